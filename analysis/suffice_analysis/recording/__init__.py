"""The recording format and the recorder."""
