"""Reading checkpoints as they are published."""
