"""The queues of a tile that has none. Compiling the loop over these removes its fast path."""

from tiled.jit.compiled import inline


@inline
def _nothing(queues: int, first: int = 0, second: int = 0, third: int = 0) -> int:
    return 0


receive = refill = reserve = submit = flush = complete = arm = disarm = _nothing
