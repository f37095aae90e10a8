"""What the daemon serves, and the decisions about it. Nothing here makes a system call."""
