"""The ways activations reach the routed experts."""
