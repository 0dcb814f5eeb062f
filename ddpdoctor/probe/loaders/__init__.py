"""Find the job's loaders and run them under each start method."""
