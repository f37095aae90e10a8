"""ConnectX cards: pyverbs makes the queues, and the compiled loop drives them itself."""
