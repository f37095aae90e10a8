"""Compiled: changes to the tables, and look-ups in them."""
