"""Ordinary UDP sockets: a provider by themselves, and every other provider's kernel path."""
