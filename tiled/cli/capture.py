"""tiled capture"""

from tiled.abi.protocol import Attach
from tiled.captures.files import CaptureFiles
from tiled.captures.library import library
from tiled.cli.options import Count, RunDir, Seconds
from tiled.cli.recording import RECONNECT_SECONDS, Write, record, refuse_a_terminal
from tiled.client.channel import Channel
from tiled.client.connection import Connection
from tiled.client.port import Port


def main(
    channel: str,
    /,
    *,
    write: Write,
    count: Count = None,
    seconds: Seconds = None,
    run_dir: RunDir = None,
) -> None:
    """Look at what a channel receives and sends, as pcapng. It never holds the channel back.

    Parameters
    ----------
    write
        The file, or - for standard output.
    count
        Stop after this many packets.
    seconds
        Stop after this long.
    """
    refuse_a_terminal(write)
    library()  # now, and not while packets wait
    connection = Connection(run_dir, Attach(channel, "capture"), 0, RECONNECT_SECONDS)
    with Channel(Port(connection)) as source:
        record("captur", [source], CaptureFiles(write), count, seconds)
