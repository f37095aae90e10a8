"""Parsing and building Ethernet, VLAN, IP, UDP and GRE."""
