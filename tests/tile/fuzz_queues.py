"""A provider whose frames are mutants, each placed right against a page that cannot be read."""

from tests.tile.fuzz_layout import SEED_SIZE, Fuzzer
from tiled.abi.frames import CHECKSUM_GOOD, CHECKSUM_MAY_BE_UNFINISHED, Frame
from tiled.abi.layout import PAGE
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.providers.socket.native.queues import arm, complete, disarm, flush, submit
from tiled.wire.checksum import fold, sum_bytes

__all__ = ["arm", "complete", "disarm", "flush", "receive", "refill", "reserve", "submit"]

scratch = raw.stack(2 * SEED_SIZE)


@routine
def below(fuzzer: Fuzzer, limit: int) -> int:
    fuzzer.random = fuzzer.random * 6364136223846793005 + 1442695040888963407
    return raw.shift_right(fuzzer.random, 33) % limit


@inline
def mutate(fuzzer: Fuzzer, frame: int) -> int:
    raw.copy(frame, fuzzer.seeds + SEED_SIZE * below(fuzzer, fuzzer.seed_count), SEED_SIZE)
    length = raw.load8(frame + SEED_SIZE - 1)
    for _ in range(below(fuzzer, 4)):
        at = frame + 12 + below(fuzzer, length - 12)
        nudged = raw.load8(at) + below(fuzzer, 5) - 2
        raw.store8(at, nudged if below(fuzzer, 2) else below(fuzzer, 256))
    for ip in range(frame + 14, frame + 47, 4):  # mend IPv4 headers, to get past their checksums
        if raw.load8(ip) >> 4 == 4 and below(fuzzer, 8):
            raw.store16(ip + 10, 0)
            raw.store16(ip + 10, fold(sum_bytes(ip, 4 * (raw.load8(ip) & 15))) ^ 0xFFFF)
    return length if below(fuzzer, 4) else below(fuzzer, SEED_SIZE)


@routine
def receive(queues: int, frames: int, limit: int) -> int:
    fuzzer, mutant = Fuzzer.at(queues), scratch()
    flags = (0, CHECKSUM_GOOD, CHECKSUM_MAY_BE_UNFINISHED)[below(fuzzer, 3)]
    for index in range(limit):
        frame, length = Frame.at(frames, index), mutate(fuzzer, mutant)
        frame.chunk, frame.length, frame.flags = fuzzer.chunks[index], length, flags
        frame.start = frame.chunk + (PAGE - fuzzer.slack - length if below(fuzzer, 8) else 0)
        raw.copy(frame.start, mutant, length)
    return limit


@inline
def refill(queues: int, frames: int, count: int) -> None:
    for index in range(count):
        Fuzzer.at(queues).chunks[index] = Frame.at(frames, index).chunk


@inline
def reserve(queues: int, frames: int, limit: int) -> int:
    for index in range(limit):
        Frame.at(frames, index).start = Fuzzer.at(queues).send_buffer
    return limit
