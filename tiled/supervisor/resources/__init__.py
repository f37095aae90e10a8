"""What the supervisor holds: memory, sockets, descriptors and its run directory."""
