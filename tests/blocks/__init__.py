"""Blocks beside spead2, baseband, tshark, and a seeded instrument that knows what it sent."""
