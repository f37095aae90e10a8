"""Frames in a row with the same kind of headers, which are published together."""

from typing import NamedTuple

from tiled.abi.frames import Frame
from tiled.jit.compiled import inline


class Run(NamedTuple):
    frames: int  # the `length` of each is that of its payload
    size: int
    shape: int
    interface: int
    now: int


@inline
def part_of(run: Run, first: int, count: int) -> Run:
    return Run(run.frames + first * Frame.SIZE, count, run.shape, run.interface, run.now)


@inline
def shape_of(frame_back: int, ip_back: int, flags: int) -> int:
    """What the slots of a run have in common, placed as in their last word."""
    return frame_back << 32 | ip_back << 48 | flags << 56


@inline
def frame_back_of(shape: int) -> int:
    """How far before the payload the frame starts."""
    return shape >> 32 & 0xFFFF


@inline
def ip_back_of(shape: int) -> int:
    """How far before the payload the IP header starts."""
    return shape >> 48 & 0xFF


@inline
def flags_of(shape: int) -> int:
    return shape >> 56
