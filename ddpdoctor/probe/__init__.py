"""Runs inside the job's processes: standard library and the job's framework, Python 3.9."""
