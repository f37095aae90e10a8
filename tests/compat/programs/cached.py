"""Echoes one batch, from a function that numba keeps on disk between runs."""

from numba import njit

import tiled


@njit(cache=True)
def count(batch):
    return len(batch)


@njit(cache=True)
def echo(channel):
    batch = channel.recv_batch()
    channel.reply(batch)
    return count(batch)


with tiled.attach("test") as channel:
    print("attached")
    print(echo(channel), "cached" if echo.stats.cache_hits else "compiled")
