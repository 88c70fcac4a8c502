"""The built-in stop policies, one per module."""
