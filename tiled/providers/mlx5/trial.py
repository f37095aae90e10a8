"""The quick check that a card must pass before `auto` takes it. No frame leaves the card."""

import secrets
import time
from dataclasses import replace
from typing import Final

from tiled.abi.frames import CHECKSUM_GOOD, SEND_CHECKSUM
from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host.links import describe_interface
from tiled.providers.base import Link, Rule
from tiled.providers.mlx5.layout import MAX_INLINE_FRAME
from tiled.providers.mlx5.selftest.checks import HEADERS, Failed, expect
from tiled.providers.mlx5.selftest.frames import MORE_FRAGMENTS, Datagram, packed
from tiled.providers.mlx5.selftest.ours import OurQueues, open_ours
from tiled.providers.mlx5.selftest.witness import Witness, open_witness

PATIENCE: Final = 5.0  # seconds, for what takes a card microseconds
LINK_SECONDS: Final = 10.0  # a link that has just been set up may train this long
DEPTH: Final = 64
PORT: Final = 40001


def _wait_for_link(name: str) -> None:
    deadline = time.monotonic() + LINK_SECONDS
    while not (found := describe_interface(name)).running:
        expect(found.up and time.monotonic() < deadline, "it has no link")
        time.sleep(0.05)


def _exchange(link: Link, ours: OurQueues, witness: Witness) -> None:
    # Addresses of its own, from the range for benchmarks: another test may be running.
    source, target = (f"198.18.{secrets.randbelow(256)}.{host}" for host in (1, 2))
    model, sums = Datagram(link.mac, source, target, PORT), ours.card.capabilities.checksums
    sizes = 60, MAX_INLINE_FRAME, MAX_INLINE_FRAME + 1, link.mtu + 14
    datagrams = [replace(model, payload=secrets.token_bytes(size - HEADERS)) for size in sizes]
    frames = list(map(bytes, datagrams))

    witness.catch(source)
    unsummed = [bytes(replace(each, checksums=not sums)) for each in datagrams]
    for batch in unsummed, unsummed[:1]:  # a lone frame goes by BlueFlame
        ours.send(batch, SEND_CHECKSUM * sums, timeout=PATIENCE)
        came = witness.receive(len(batch), PATIENCE)
        expect(came == frames[: len(batch)], "a frame that it sent was lost or changed")

    ours.steer([Rule(packed(target), PORT, PORT, link.mac)])
    expect(not ours.card.refusals, "".join(ours.card.refusals[:1]).removesuffix("."))
    others = {"port": PORT + 1}, {"vlan": 5}, {"fragment": MORE_FRAGMENTS}
    strays = [bytes(replace(model, **each)) for each in others]  # type: ignore[arg-type]
    frames.append(frames[0][:-1] + bytes([frames[0][-1] ^ 1]))
    ours.arm()
    witness.send(strays + frames, timeout=PATIENCE)
    expect(ours.wait(PATIENCE), "a frame did not wake its receiver")
    received = ours.receive(len(frames), PATIENCE)
    expect([each.data for each in received] == frames, "it steered or received a frame wrongly")
    expect(not received[-1].flags & CHECKSUM_GOOD, "it passed a wrong checksum")
    ours.check()


def try_card(link: Link, settings: InterfaceConfig) -> None:
    """With the queues that these settings would get. Raises ResourceError, saying what failed."""
    keys = {"depth": DEPTH, "tune": settings.tune, "striding": settings.striding}
    try:
        _wait_for_link(link.name)
        with open_witness(link) as witness, open_ours(link, **keys) as ours:  # type: ignore[arg-type]
            _exchange(link, ours, witness)
    except (Failed, ResourceError) as error:
        raise ResourceError(
            f"the card did not pass the check of its queues: {str(error).removesuffix('.')}. "
            'To take it unchecked, set provider = "mlx5".'
        ) from error
