"""Watch how a rehearsed job learns. `hooks` calls the other modules."""
