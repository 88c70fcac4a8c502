"""The `suffice` command."""
