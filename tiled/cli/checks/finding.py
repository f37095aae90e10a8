"""One thing that the doctor saw."""

from pathlib import Path
from typing import Final, Literal

from msgspec import Struct

PROC: Final = Path("/proc")


class Finding(Struct, frozen=True):
    """With a `problem` the config cannot run as written. With `advice` it can, but worse."""

    check: str
    level: Literal["ok", "advice", "problem"]
    text: str
    cure: str | None = None  # a command for a shell; None when `text` itself says what to do


def cpus_in(text: str) -> set[int]:
    """The kernel's way to list CPUs, such as 0-3,8."""
    spans = (part.partition("-") for part in text.split(",") if part)
    return {cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)}


def listed(cpus: set[int]) -> str:
    spans: list[list[int]] = []
    for cpu in sorted(cpus):
        if spans and spans[-1][-1] == cpu - 1:
            spans[-1][1:] = [cpu]
        else:
            spans.append([cpu])
    return ",".join("-".join(map(str, span)) for span in spans)
