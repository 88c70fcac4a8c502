"""Calibration profiles, and the statistics of audits."""
