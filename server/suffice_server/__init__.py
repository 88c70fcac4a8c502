"""The HTTP layer: a launcher, and an endpoint plugin for vLLM's API server."""
