"""Offline tools: record traces, replay policies over them, calibrate, and report."""
