"""A compiled module that lets Python call each of the provider's functions."""

from tiled.jit.compiled import export
from tiled.providers.xdp import queues as provider


@export
def receive(queues: int, frames: int, limit: int) -> int:
    return provider.receive(queues, frames, limit)


@export
def refill(queues: int, frames: int, count: int) -> None:
    provider.refill(queues, frames, count)


@export
def reserve(queues: int) -> int:
    return provider.reserve(queues)


@export
def submit(queues: int, frame: int, length: int, flags: int) -> None:
    provider.submit(queues, frame, length, flags)


@export
def flush(queues: int) -> None:
    provider.flush(queues)


@export
def complete(queues: int) -> int:
    return provider.complete(queues)


@export
def arm(queues: int) -> bool:
    return provider.arm(queues)


@export
def disarm(queues: int) -> None:
    provider.disarm(queues)
