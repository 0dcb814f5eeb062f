"""Observe training: steps, collectives, checkpoints, and what grows or goes stale."""
