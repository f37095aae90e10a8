"""The compiled functions that Python calls."""

from tiled.captures.native.capture_files import name_key, read_capture
from tiled.captures.native.recording import write_blocks

__all__ = ["name_key", "read_capture", "write_blocks"]
