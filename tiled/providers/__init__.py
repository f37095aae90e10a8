"""Providers drive a tile's queues. `base` says what each one must offer."""
