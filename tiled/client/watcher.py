"""The thread behind `Channel.fileno`, for what no doorbell tells."""

import select
import threading
import time
import weakref
from contextlib import suppress

from tiled.client.connection import Connection
from tiled.client.request import RETRY_SECONDS
from tiled.errors import TiledError

WATCH_SECONDS, OBSERVER_SECONDS = 0.25, 0.001


def _look(connection: Connection) -> tuple[int, float] | None:
    """One turn of `_watch`. Returns the link to watch next, and for how long; None at the end."""
    # A daemon may end the channel, so what waits in the rings is read first.
    view = connection.view if connection.notice_outage() else None
    if view and (not connection.calls.has_unread() or view.unsent_bytes()):
        with suppress(TiledError):  # it is the connection's `failure`
            connection.try_to_return()
    if not (view := connection.view):
        return None
    if view.is_observer and connection.calls.has_unread():
        connection.calls.update_readiness()
    return connection.session.link, OBSERVER_SECONDS if view.is_observer else WATCH_SECONDS


def _watch(reference: "weakref.ref[Connection]") -> None:
    """Stands in for the tiles behind `Channel.fileno`: for an observer, and in an outage.

    It holds the channel only while it looks, so that one that is dropped still closes.
    """
    while (connection := reference()) and (found := _look(connection)):
        del connection
        link, seconds = found
        if link < 0:
            time.sleep(RETRY_SECONDS)
        else:
            waiter = select.poll()
            waiter.register(link, select.POLLIN)
            waiter.poll(1000 * seconds)


def start_watcher(connection: Connection) -> None:
    threading.Thread(
        target=_watch, args=[weakref.ref(connection)], name="tiled", daemon=True
    ).start()
