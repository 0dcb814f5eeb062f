"""How the runner and the probe talk to each other. Private; standard library only."""
