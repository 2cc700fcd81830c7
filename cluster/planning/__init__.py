"""What is decided, refused or shown before Ray starts and weights load."""
