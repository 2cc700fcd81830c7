"""The Ray Serve application: router, HTTP APIs, cache service and command line."""
