"""A compiled module that lets Python call each of the provider's functions."""

from tiled.jit.compiled import export
from tiled.providers.xdp.native import queues as provider


@export
def receive(queues: int, frames: int, limit: int) -> int:
    return provider.receive(queues, frames, limit)


@export
def refill(queues: int, frames: int, count: int) -> None:
    provider.refill(queues, frames, count)


@export
def reserve(queues: int, frames: int, limit: int) -> int:
    return provider.reserve(queues, frames, limit)


@export
def submit(queues: int, frames: int, count: int) -> None:
    provider.submit(queues, frames, count)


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
