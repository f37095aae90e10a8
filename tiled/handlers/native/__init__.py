"""What the compile child makes of a handler."""
