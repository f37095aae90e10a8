"""`tiled exec`: real programs on each provider, and random calls with and without the library.

Every result is compared, under ASan, UBSan and TSan too.
"""
