"""Compiled: both ends of each ring and doorbell, so that paired fences are neighbours."""
