"""What the daemon serves, and the decisions about it. Nothing here does I/O."""
