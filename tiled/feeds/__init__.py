"""`tiled.feed`: the ordered messages of an exchange's redundant lines."""
