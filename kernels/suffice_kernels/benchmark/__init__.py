"""Validates the GPU kernels and times them against vLLM's and PyTorch's."""
