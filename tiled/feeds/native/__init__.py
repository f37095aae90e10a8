"""The compiled half of `tiled.feeds`. Python loads `exports`."""
