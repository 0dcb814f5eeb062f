"""Load every sample in disposable processes."""
