"""Follows Nasdaq's ITCH on any number of lines, recovers gaps, and keeps the best bid and offer.

python examples/best_prices.py STOCK HOST:PORT LINE...

HOST:PORT is the re-request server. A line is a channel's name, or a capture file. It starts from
the day's first message however late it is run, and ends with the last, or with the files.
"""

import sys
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import tiled


class Book:
    def __init__(self):
        self.orders = {}  # each one's side, price and shares, by its reference
        self.levels = {b"B": Counter(), b"S": Counter()}  # the shares at each price

    def add(self, reference, side, price, shares):
        self.orders[reference] = side, price, shares
        self.levels[side][price] += shares

    def reduce(self, reference, by=None):
        side, price, shares = self.orders.pop(reference)
        self.levels[side][price] -= shares
        if by is not None and by < shares:
            self.add(reference, side, price, shares - by)
        elif not self.levels[side][price]:
            del self.levels[side][price]
        return side

    def replace(self, reference, new_reference, price, shares):
        self.add(new_reference, self.reduce(reference), price, shares)

    def best(self, side):
        if not (levels := self.levels[side]):
            return "none"
        price = max(levels) if side == b"B" else min(levels)
        return f"{levels[price]} at {price / 10_000:.2f}"


# What each type of message does to the book, and the columns that it needs after the order's.
CHANGES = {
    "AddOrder": (Book.add, "side", "price", "shares"),
    "AddOrderWithMpid": (Book.add, "side", "price", "shares"),
    "OrderExecuted": (Book.reduce, "shares"),
    "OrderExecutedWithPrice": (Book.reduce, "shares"),
    "OrderCancel": (Book.reduce, "shares"),
    "OrderDelete": (Book.reduce,),
    "OrderReplace": (Book.replace, "new_order_reference", "price", "shares"),
}


def apply(book, tables, locate):
    """NumPy picks one stock's rows. `index` puts the tables back into the feed's order."""
    changes = []
    for name, (change, *columns) in CHANGES.items():
        rows = tables[name][tables[name]["stock_locate"] == locate]
        changes += [(row, change) for row in rows[["index", "order_reference", *columns]].tolist()]
    for (_, *values), change in sorted(changes):
        change(book, *values)


def follow(feed, stock):
    book, locate, shown = Book(), 0, None
    while True:
        messages = feed.recv_messages()
        if feed.gaps or messages.run:
            sys.exit(f"the book is out of date: a new session, or the gaps {feed.gaps}")
        tables = messages.decode(tiled.formats.ITCH50)
        directory = tables["StockDirectory"]
        locate = max(directory["stock_locate"][directory["stock"] == stock], default=locate)
        apply(book, tables, locate)
        if (quote := f"bid {book.best(b'B')}, offer {book.best(b'S')}") != shown:
            print(shown := quote, flush=True)
        if b"C" in tables["SystemEvent"]["event_code"]:
            return


stock, server, *names = sys.argv[1:]
host, _, port = server.rpartition(":")
with ExitStack() as stack:
    lines = [(tiled.open_pcap if Path(name).is_file() else tiled.attach)(name) for name in names]
    recover = tiled.formats.MoldRequests((host, int(port)))
    feed = tiled.feed(
        map(stack.enter_context, lines), tiled.formats.MOLDUDP64, recover=recover, start=1
    )
    print("following", len(lines), "lines", flush=True)
    with feed, suppress(EOFError):
        follow(feed, stock.encode().ljust(8))
print(feed.stats()["fills"]["wins"], "packets were recovered")
