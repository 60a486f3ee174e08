"""`benchbed watch`: runs a command, or a block of code, for real, and records it."""
