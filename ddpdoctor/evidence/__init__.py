"""Typed records: the only thing that crosses between processes. Standard library only."""
