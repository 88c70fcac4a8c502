"""Kernels for Softmax₁ attention, exp(z) / (1 + sum exp(z)), and for CPU matrix multiplication."""
