"""One module per command. Each defines `add_command`, and defers its imports until it runs."""
