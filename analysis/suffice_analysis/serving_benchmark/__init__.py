"""Throughput and latency of the baseline and each policy, measured over HTTP."""
