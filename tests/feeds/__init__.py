"""Feeds on random days, beside the truth and a plain model that runs the same tables.

The days have loss, duplication, lag, retransmissions, heartbeats, wraps, resets and dead lines.
Decoding is compared with the itchfeed and sbe packages.
"""
