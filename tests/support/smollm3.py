"""Requests that the end-to-end tests send to SmolLM3-3B."""

MODEL = "HuggingFaceTB/SmolLM3-3B"
PRODUCT_MESSAGES = [{"role": "user", "content": "What is 20*23?"}]
"""Easy enough to be answered correctly after truncated reasoning, in any batch."""
SHORT_BUDGET = {"stop_policy": {"name": "budget", "tokens": 40}}
