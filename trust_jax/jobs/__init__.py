"""The commands. Each reads from top to bottom in a file of its own."""
