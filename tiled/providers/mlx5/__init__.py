"""ConnectX cards: libmlx5 makes the queues, and the compiled loop drives them itself."""
