"""Locates the Termination Circuit by running experiments on recorded traces with transformers."""
