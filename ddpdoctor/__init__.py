"""Find DataLoader, worker, rank and GPU failures before a long training job starts."""

# The job's interpreter imports this package too, so it must import nothing.
__version__ = "0.1.0"
