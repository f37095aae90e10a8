"""Follows the host's firewall, so that the fast path takes only what the kernel would let pass.

`watcher` reads a `Snapshot` whenever something changes. From there on all is pure: `walk` runs
chains, `judge` turns their outcomes into a verdict for one link, address and port, and `survey`
gathers the verdicts that the channels need.
"""
