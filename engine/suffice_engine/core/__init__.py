"""The stop decision for one choice. This package has no I/O, torch or vLLM."""
