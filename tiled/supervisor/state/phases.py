"""The phases of an interface's worker, and every step from one to another."""

from enum import Enum, auto
from typing import Final


class Phase(Enum):
    DOWN = auto()  # no worker has the interface's memory
    PREPARING = auto()  # one is being told the state, and opens the card
    STARTING = auto()  # it was told to run its tiles
    SERVING = auto()  # it has said that they run
    STOPPING = auto()  # it was told to stop, or was killed, and has yet to end

    @property
    def may_run_tiles(self) -> bool:
        """While it does, what is a tile's to write is not the supervisor's."""
        return self in (Phase.STARTING, Phase.SERVING, Phase.STOPPING)


class Event(Enum):
    PREPARE = auto()
    START = auto()
    STARTED = auto()
    STOP = auto()
    ENDED = auto()


# A worker's answers can come after it was stopped, or was seen to end.
STEPS: Final = {
    Phase.DOWN: {
        Event.PREPARE: Phase.PREPARING,
        Event.STARTED: Phase.DOWN,
        Event.STOP: Phase.DOWN,
        Event.ENDED: Phase.DOWN,
    },
    Phase.PREPARING: {
        Event.START: Phase.STARTING,
        Event.STOP: Phase.PREPARING,
        Event.ENDED: Phase.DOWN,
    },
    Phase.STARTING: {
        Event.STARTED: Phase.SERVING,
        Event.STOP: Phase.STOPPING,
        Event.ENDED: Phase.DOWN,
    },
    Phase.SERVING: {Event.STOP: Phase.STOPPING, Event.ENDED: Phase.DOWN},
    Phase.STOPPING: {
        Event.STARTED: Phase.STOPPING,
        Event.STOP: Phase.STOPPING,
        Event.ENDED: Phase.DOWN,
    },
}
