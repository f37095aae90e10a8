"""Where and how `tiled.feed` asks for what its lines lost."""

from dataclasses import KW_ONLY, dataclass

from tiled.errors import ConfigError
from tiled.formats.fields import whole_number


@dataclass(frozen=True)
class MoldRequests:
    """A MoldUDP64 re-request server, at `(host, port)`."""

    server: tuple[str, int]
    timeout: float = 0.5  # seconds, for each answer
    _: KW_ONLY
    tries: int = 4  # requests in a row that bring nothing, after which a gap is given up
    rate: float = 1000  # requests a second, at most

    def __post_init__(self) -> None:
        if not isinstance(self.server, tuple | list) or len(self.server) != 2:
            raise ConfigError(f"server must be (host, port), not {self.server!r:.60}.")
        whole_number("the server's port", self.server[1], 1, 0xFFFF)
        whole_number("tries", self.tries, 1)
        for name, most in ("timeout", 86400), ("rate", 10**9):
            if not 0 < (value := getattr(self, name)) <= most:
                raise ConfigError(f"{name} must be above 0 and at most {most}, not {value}.")
