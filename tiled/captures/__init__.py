"""Capture files: `tiled.open_pcap`, recording and replaying."""
