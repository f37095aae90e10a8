"""The compiled half of tiled.segments."""
