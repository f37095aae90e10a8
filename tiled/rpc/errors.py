"""How a call can fail."""

from tiled.errors import TiledError


class RpcError(TiledError):
    """The base of the errors that only calls raise."""


class RemoteError(RpcError):
    """The handler raised. `name` is its exception's class, and `text` what that said."""

    name = text = ""


class NoHandler(RpcError, LookupError):
    """The server has no handler for this request type."""


class PeerDead(RpcError, ConnectionError):
    """The server stopped answering, or closed. A pending call ran once or not at all."""


class PeerRestarted(RpcError, ConnectionResetError):
    """The server no longer knows the session. A pending call ran once or not at all."""


class ReadFailed(RpcError, ConnectionError):
    """An RDMA read failed, which ends the session. A pending call ran once or not at all."""


class Refusal(Exception):
    """Raised by a library's handler, to fail a call with a status of that library's."""

    def __init__(self, status: int, text: str = "") -> None:
        super().__init__()
        self.status, self.text = status, text
