"""Take the place of a launcher, and keep every rendezvous on this machine."""
