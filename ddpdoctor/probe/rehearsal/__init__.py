"""Play the whole job in miniature: shorten its loops, and record what its ranks do."""
