"""An attention worker on a GPU, and the routed experts that it holds or borrows."""
