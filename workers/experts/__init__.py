"""The routed experts, and the ways activations reach them."""
