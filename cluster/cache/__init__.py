"""The cache service: prefix blocks on a folder."""
