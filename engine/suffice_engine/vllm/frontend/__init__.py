"""Code that runs in vLLM's API process."""
