"""From the pictures in a request to a prompt's placeholders and the engine's images."""
