"""See each of torch's kernels: to skip it, to time it, and to count the memory that it takes."""
