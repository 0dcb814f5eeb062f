"""Leave the job's loops after a few turns, and reach the branches that come late."""
