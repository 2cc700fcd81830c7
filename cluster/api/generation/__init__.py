"""From an `Order` to the engine, and from its events to the `Piece`s that an API writes."""
