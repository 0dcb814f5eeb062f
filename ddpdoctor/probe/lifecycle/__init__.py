"""Run the script, follow it into its child processes, and stop it."""
