"""Every error that tiled raises. Each also derives from the built-in that a socket would raise."""


class TiledError(Exception):
    """The base of all of tiled's errors. The message names the cause and the cure."""


class ConfigError(TiledError, ValueError):
    """The config, or the keys given to `bind`, cannot be used as written."""


class ResourceError(TiledError, OSError):
    """The host lacks something: memory, a port, a device, a library or a privilege."""


class NoDaemon(TiledError, ConnectionRefusedError):
    """No daemon answers in the run directory."""


class DaemonGone(TiledError, ConnectionResetError):
    """The daemon went away, and did not come back within `reconnect` seconds."""


class UnknownChannel(TiledError, LookupError):
    """The daemon has no such channel or shard."""


class AccessDenied(TiledError, PermissionError):
    """The config does not allow this user to do that."""


class InUse(TiledError, OSError):
    """The name or port is taken, or a limit on channels, consumers or memory is reached."""


class VersionMismatch(TiledError, OSError):
    """The daemon's layout or protocol is one that this client does not know."""


class ProtocolError(TiledError, OSError):
    """A control message was not valid."""


class ChannelClosed(TiledError, OSError):
    """The channel was closed, was removed by a reload, or belongs to the parent of a fork."""


class StaleBatch(TiledError, ValueError):
    """A batch's packets were used after the next receive had released them."""


class PayloadTooLarge(TiledError, OSError):
    """A payload is above the channel's `max_datagram`."""


class BadAddress(TiledError, ValueError, OSError):
    """An address is not a `(host, port)` that the channel can send to or from."""


class ShortPacket(TiledError, ValueError):
    """A packet is shorter than the record that was asked for."""


class Timeout(TiledError, TimeoutError):
    """Nothing came, or there was no room, in the time given."""

    sent = 0  # how many of a batch were accepted before that


class WouldBlock(Timeout, BlockingIOError):
    """The same, on a channel after `setblocking(False)`."""


class BadCapture(TiledError, ValueError):
    """A file is no capture, or is damaged or cut short."""


class EndOfCapture(TiledError, EOFError):
    """Every packet of a capture has been read."""
