"""Keep the job from changing files or reaching schedulers, installers and trackers."""
