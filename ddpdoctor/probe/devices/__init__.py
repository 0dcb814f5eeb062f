"""Which accelerator this process has, and the rules about who may use it."""
