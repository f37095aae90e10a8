"""Compiled: the queues, as `tiled.providers.base` describes them."""
