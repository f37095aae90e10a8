"""The kernel's routes, mirrored into shared memory and looked up from compiled code."""
