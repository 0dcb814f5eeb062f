"""Modules that the runner starts as a main program, where the user names no script."""
