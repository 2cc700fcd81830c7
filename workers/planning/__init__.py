"""What goes where, whether it fits, and how fast it could be. It reads no weights."""
