"""The compiled half of `tiled.blocks`. Python loads `exports`."""
