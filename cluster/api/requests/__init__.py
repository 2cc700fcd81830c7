"""What the APIs' request bodies have in common."""
