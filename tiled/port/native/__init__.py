"""What a library's compiled code needs of a channel."""
