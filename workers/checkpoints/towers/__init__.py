"""Vision towers in checkpoints. One that cannot be used never keeps a model from serving text."""
