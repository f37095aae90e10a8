"""tiled beside plain sockets.

Its frames on random hosts, and what random sockets and containers receive with it and without.
"""
