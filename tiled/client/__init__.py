"""The consumer's side. Users import its public names from `tiled`; start reading at `channel`."""
