"""Code that runs in vLLM's engine core process."""
