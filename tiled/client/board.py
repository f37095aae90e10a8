"""Asks the daemon for a board, on which the tiles place a consumer's data, and gives it up."""

from tiled.abi import protocol
from tiled.abi.protocol import Place, Report
from tiled.client import control
from tiled.client.port import Port
from tiled.errors import ResourceError, TiledError
from tiled.shm.mapping import Mapping, prefer_huge_pages

COMPILE_SECONDS = 300.0


def open_board(port: Port, size: int) -> Mapping:
    """Raises ResourceError with a clause that says why not. It may take seconds."""
    connection = port.connection
    with control.connect(connection.run_dir)[0] as link:
        answer, fds = control.ask(link, Place(connection.reply.id, size), patience=COMPILE_SECONDS)
    try:
        if not fds:
            raise ResourceError(answer.body["why"] if isinstance(answer, Report) else "")
        prefer_huge_pages(Mapping(size, fds[0]), fds[0])
        return Mapping(size, fds[0], populate=True)
    finally:
        protocol.close_all(fds)


def close_board(port: Port) -> bool:
    """Only while no thread receives. Returns whether every packet that waits is whole again."""
    connection = port.connection
    try:
        return bool(control.report(connection.run_dir, Place(connection.reply.id, 0))["done"])
    except TiledError:
        return False
