"""The decoder, and the data that tells model families apart."""
