"""AF_XDP, for any card. Start at `card`, which puts the other modules together."""
