"""The ring and both sleep handshakes, as models for spin.

Stores become visible late and out of order. Each fence is also removed in turn, to show that the
check fails without it.
"""
