"""Shape-only runs: heavy kernels are skipped, and their results take no memory."""
