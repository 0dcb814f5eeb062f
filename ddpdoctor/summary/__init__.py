"""Say what each command examined and what it did not."""
