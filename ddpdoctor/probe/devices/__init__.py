"""Accelerators: watch a real one, or stand in for one that is missing."""
