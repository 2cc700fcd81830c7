"""The Serve deployments: one class for each role."""
