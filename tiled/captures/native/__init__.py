"""The compiled half of `tiled.captures`. Python loads `exports`."""
