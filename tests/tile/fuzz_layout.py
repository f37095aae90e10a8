from tiled.abi.frames import MAX_BATCH, QueueState
from tiled.jit.layout import I64, Array, Layout, array

SEED_SIZE = 256


class Fuzzer(Layout):
    state: QueueState
    random: I64
    seeds: I64  # frames, SEED_SIZE apart, each with its length in its last byte
    seed_count: I64
    slack: I64  # between a frame's end and the guard page
    send_buffer: I64
    chunks: Array[int] = array(I64, MAX_BATCH)
