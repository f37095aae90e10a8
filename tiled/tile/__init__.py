"""A tile's compiled loop (start at `loop`), and the worker process around it (`worker`)."""
