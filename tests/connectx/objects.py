"""The objects that commands make. One that another uses cannot be destroyed."""

import itertools
from collections import Counter, defaultdict

INTERNAL_ERROR, BAD_OPCODE, BAD_PARAMETER, BAD_RESOURCE, LIMIT_EXCEEDED, BAD_STATE = (
    1,
    2,
    3,
    5,
    8,
    9,
)
# A send doorbell names an SQ or a QP, so their numbers must differ. mlx5_ib keeps all shared
# receive queues in one table, so theirs must too. Key 1, or 0x100, ends a list of buffers.
FIRST_NUMBER = {"uar": 16, "qp": 0x100, "sq": 0x8000, "rmp": 0x100, "xrc_srq": 0x8000, "mkey": 0x10}


class Refused(Exception):
    """Arguments: the command's status, and why."""


class Thing:
    def __init__(self, *uses, **parts):
        self.uses = list(uses)
        self.__dict__.update(parts)


class Objects:
    def __init__(self):
        self._by_kind = defaultdict(dict)

    def all(self, *kinds):
        return [thing for kind in kinds for thing in self._by_kind[kind].values()]

    def add(self, kind, thing):
        """The lowest free number is given out, so a stale one soon names something else."""
        taken = self._by_kind[kind]
        number = next(
            each for each in itertools.count(FIRST_NUMBER.get(kind, 1)) if each not in taken
        )
        thing.kind, thing.number, taken[number] = kind, number, thing
        return number

    def get(self, kind, number):
        return self._by_kind[kind].get(number)

    def find(self, kind, number):
        if not (thing := self.get(kind, number)):
            raise Refused(BAD_RESOURCE, f"there is no {kind} {number}")
        return thing

    def remove(self, kind, number):
        thing = self.find(kind, number)
        for user in self.all(*self._by_kind):
            if thing in user.uses:
                raise Refused(BAD_STATE, f"{user.kind} {user.number} uses {kind} {number}")
        return self._by_kind[kind].pop(number)

    def census(self):
        """Keys that mlx5_ib has freed, and keeps for the next registration, reach no memory."""
        things = self.all(*self._by_kind)
        return Counter(
            each.kind for each in things if each.kind != "mkey" or not each.region.is_free
        )
