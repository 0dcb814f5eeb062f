"""A folder as the target: decode the files in it, with no script and no torch."""
