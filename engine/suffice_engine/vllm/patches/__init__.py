"""Every vLLM attribute that Suffice replaces."""
