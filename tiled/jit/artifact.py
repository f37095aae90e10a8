"""A compiled module, as a file."""

import hashlib
import json
from pathlib import Path
from typing import Any, Final, NamedTuple

ROOT: Final = Path(__file__).parents[2]  # holds the package
REFUSED: Final = 3  # the compiler's exit status for a user's code. It has printed why.


def digest_of(file: str) -> str:
    """A relative name is below ROOT."""
    try:
        return hashlib.sha256((ROOT / file).read_bytes()).hexdigest()
    except OSError:
        return ""


class Build(NamedTuple):
    sources: dict[str, str]  # the digest of every file of ours that the compiler imported
    exports: dict[str, int]  # how many arguments each takes
    code: bytes
    notes: dict[str, Any]  # what the module left in `tiled.jit.compiled.notes`

    def to_bytes(self) -> bytes:
        body = json.dumps([self.sources, self.exports, self.notes]).encode() + b"\n" + self.code
        return hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, content: bytes) -> "Build":
        header, _, code = content[32:].partition(b"\n")
        sources, exports, *notes = json.loads(header)
        return cls(sources, exports, code, dict(*notes))

    @classmethod
    def read(cls, path: Path) -> "Build | None":
        """The build in `path`, unless it is missing, damaged or older than its source."""
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if hashlib.sha256(content[32:]).digest() != content[:32]:
            return None
        build = cls.from_bytes(content)
        is_fresh = all(digest_of(file) == digest for file, digest in build.sources.items())
        return build if is_fresh else None

    def movable(self) -> "Build":
        """The same, for a copy of the package in any other folder."""
        sources = {str(Path(file).relative_to(ROOT)): each for file, each in self.sources.items()}
        return self._replace(sources=sources)
