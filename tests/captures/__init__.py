"""Capture files beside tshark, tcpdump, tcpreplay and the kernel's joining of fragments."""
