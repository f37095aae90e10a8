"""Lets one tile place data on consumers' boards. See `tiled.abi.placing`."""

from tiled.abi import tile as layout
from tiled.abi.placing import PLACER_BYTES, Placer
from tiled.abi.tile import RingProducer
from tiled.jit.layout import address_of
from tiled.shm.mapping import Mapping
from tiled.worker.runner import Runner


class Boards:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._placers: dict[str, tuple[RingProducer, Mapping, Mapping]] = {}  # by consumer

    def set(self, consumer: str, producer: RingProducer, board: Mapping, code: int) -> None:
        """With no `code` it places nothing, and keeps the board to fill holes from."""
        if not producer.stride:  # the ring takes each frame's chunk, which is cheaper still
            return
        memory = Mapping(PLACER_BYTES)
        placer = Placer.at(memory.address)
        placer.code, placer.board, placer.size = code, board.address, board.size
        self._runner.set(producer, placer=code and memory.address)
        self._runner.commit()
        self._placers[consumer] = producer, memory, board

    def drop(self, consumer: str, *, fills_holes: bool) -> None:
        """Holes may be filled only while the consumer reads nothing."""
        if consumer in self._placers:
            producer, memory, _ = self._placers[consumer]
            self._runner.set(producer, placer=0)
            if fills_holes:
                self._runner.post(layout.FILL_HOLES, address_of(producer), memory.address)
            self._runner.commit()
            del self._placers[consumer]
