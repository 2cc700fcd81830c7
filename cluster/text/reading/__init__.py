"""From a reply's tokens to its thoughts, answers and calls."""
