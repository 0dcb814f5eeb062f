"""The command line: parse, call the runner, render."""
