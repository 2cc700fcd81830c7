"""How one role reaches another."""
