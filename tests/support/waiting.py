import os
import time

SLOWNESS = 6 if os.environ.get("TILED_VM") else 1  # an emulated daemon takes 30 s to start


def wait_until(fact, timeout=20.0 * SLOWNESS, what=None):
    """Return the first true value of `fact()`. `what` is a text, or a function that gives one."""
    deadline = time.monotonic() + timeout
    pause = 0.001
    while not (value := fact()):
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return value
