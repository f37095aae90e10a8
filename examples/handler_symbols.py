"""Filters a feed by symbol inside the tile. The consumer says which symbols it wants.

    [[channel]]
    name = "quotes"
    ports = 9000
    handler = "/etc/tiled/handler_symbols.py:by_symbol"

    python handler_symbols.py 17 4021     # the symbols' numbers

A quote is a symbol's number and a price, as QUOTE has them. Other symbols wake nobody.
"""

import sys

import numpy as np

import tiled

QUOTE = np.dtype([("symbol", ">u2"), ("price", ">u4")])


@tiled.handler(state=np.dtype([("unwanted", "u8")]), table=np.dtype([("wanted", "?", 65536)]))
def by_symbol(packet, state, table):
    if table.wanted[packet.read_be(np.uint16, 0)]:
        return tiled.PASS
    state.unwanted += 1
    return tiled.DROP


def main():
    with tiled.attach("quotes") as channel:
        channel.table.wanted[:] = False
        channel.table.wanted[[int(each) for each in sys.argv[1:]]] = True
        print("ready", flush=True)
        while True:
            for symbol, price in channel.recv_batch().records(QUOTE, short="zero").tolist():
                print(symbol, price, f"({channel.state.unwanted.sum()} unwanted)", flush=True)


if __name__ == "__main__":
    main()
