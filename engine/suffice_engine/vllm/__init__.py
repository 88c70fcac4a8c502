"""Binds the controller to vLLM. Nothing else in this package imports vLLM."""
