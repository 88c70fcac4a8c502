"""The FROST checkpoint format."""
