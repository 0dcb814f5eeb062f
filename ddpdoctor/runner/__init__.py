"""Start, watch and end the job. Never imports torch or the user's code."""

from pathlib import Path

PACKAGE = Path(__file__).parents[1]
