"""Every path that the server answers."""
