"""Says why packets fit no block, and what to change."""

import logging
from typing import Final

from tiled.blocks import layout as b
from tiled.blocks.layout import Assembly
from tiled.blocks.placers import Placer
from tiled.formats.rows import Spead, Vdif, Vita49
from tiled.words import counted

log = logging.getLogger("tiled")

ENOUGH: Final = 16  # packets of a kind that are worth a warning while the stream flows
MANY_SKIPPED: Final = 4096


def _cause(verdict: int, value: int, state: Assembly, placer: Placer) -> str:
    """The end of a sentence that begins "N packets". `value` is from the last of them."""
    form, payload = placer.format, state.payload
    if verdict == b.TOO_SHORT and not (value and payload):
        return (
            "had no data. "
            "Check `header`, or what `place` returns. A heap with no length needs payload="
        )
    if verdict == b.TOO_SHORT:
        return (
            f"had too little data, such as {value} bytes for a row of {payload}. "
            "Leave out payload=, or give short=True"
        )
    if verdict == b.TOO_LONG:
        return (
            f"had too much data, such as {value} bytes for a row of {state.widest}. "
            "Give a larger payload="
        )
    if verdict == b.MALFORMED:
        return f"were not well-formed {type(form).__name__.upper()}. Check the port, and any offset"
    if verdict == b.OFF_STEP and value < form.first:
        return f"had a time below first={form.first}, such as {value}. Lower that"
    if verdict == b.OFF_STEP:
        return (
            f"had a time that is not first={form.first} plus a multiple of step={form.step}, "
            f"such as {value}. If the step is right, give first={value % form.step}"
        )
    if verdict == b.UNKNOWN_SOURCE and isinstance(form, Vita49):
        return f"were of another stream, such as {value:#x}. List the ids that you want in streams="
    if verdict == b.UNKNOWN_SOURCE:
        named = f"named another source, such as {value}" if value >= 0 else "named no source"
        return f"{named}. Check source=, sources=, first_source= and source_step="
    if verdict == b.NO_TIME and isinstance(form, Spead):
        return f"had no immediate item {value:#x}. Give the id of the heaps' time as time="
    if verdict == b.NO_TIME:
        cure = "Give sample_rate=" if value else "Leave out packets_per_second="
        return f"had no timestamp in picoseconds. {cure}"
    if verdict == b.NO_HEAP_START:
        return "came without their heap's first packet, which names its items. It was lost or late"
    if verdict == b.OUT_OF_RANGE and isinstance(form, Vdif):
        return f"had a frame number such as {value}. Raise frames_per_second above that"
    if verdict == b.OUT_OF_RANGE:
        return (
            f"got an impossible block, or a row such as {value} with packets={state.packets}. "
            "Check `place`"
        )
    if verdict == b.STRAY:
        return (
            f"had a time far from all others, such as {value}. "
            "If most do, check the time's field, order= and step="
        )
    return "had other data for a row that was already filled. Check source= and sources="


class Reasons:
    """Warns once of each kind of packet that fits no block."""

    def __init__(self, name: str, state: Assembly, placer: Placer) -> None:
        self._name, self._state, self._placer = name, state, placer
        self._told: set[str] = set()

    def counts(self) -> dict[str, int]:
        found = zip(b.MISPLACED, [*self._state.counts][b.TOO_SHORT :], strict=True)
        return {reason: count for reason, count in found if count}

    def _warn(self, reason: str, count: int, cause: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            log.warning("assembling %r: %s %s.", self._name, counted(count, "packet"), cause)

    def tell(self, *, is_quiet: bool) -> None:
        """While packets flow, a few odd ones are not worth a warning yet."""
        state, shape = self._state, self._placer.shape
        for reason, count in self.counts().items():
            if reason not in self._told and (is_quiet or count >= ENOUGH):
                verdict = b.TOO_SHORT + b.MISPLACED.index(reason)
                self._warn(
                    reason, count, _cause(verdict, state.examples[verdict], state, self._placer)
                )
        skipped = state.counts[b.SKIPPED]
        if skipped >= (ENOUGH if is_quiet else MANY_SKIPPED) and not state.run_count:
            self._warn("skipped", skipped, "were skipped, and none had data. Check the format")
        if shape.off_rate >= ENOUGH and 2 * shape.off_rate > shape.in_a_row:
            cure = f"Their timestamps show packets_per_second={shape.nanorate / 1e9:.9g}"
            self._warn("rate", shape.off_rate, f"did not follow at the rate that was given. {cure}")
