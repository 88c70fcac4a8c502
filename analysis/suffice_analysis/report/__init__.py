"""The HTML report: one file with no external assets."""
