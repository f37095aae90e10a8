"""Shared memory: its layouts, and making, finding and mapping it."""
