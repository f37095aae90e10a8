"""The compiled half of the streams. `tiled.streams.library` loads it."""
