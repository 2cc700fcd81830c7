"""The server and its middleware: who gets in, and how bodies come and replies go."""
