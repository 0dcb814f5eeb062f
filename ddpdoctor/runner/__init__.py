"""Start, watch and end the job. Never imports torch or the user's code."""
