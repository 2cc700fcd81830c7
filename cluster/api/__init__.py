"""The HTTP API. It knows nothing of Ray: a `Backend` stands for the workers."""
