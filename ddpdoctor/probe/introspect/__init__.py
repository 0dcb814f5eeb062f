"""Look at the job's values, objects, source and resources without changing them."""
