"""Each check returns what it saw, or raises. No frame is addressed beyond the card."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Final

from msgspec.structs import replace as replace_rule

from tiled.abi.frames import CHECKSUM_GOOD, HARDWARE_TIME, SEND_CHECKSUM
from tiled.errors import ResourceError, TiledError
from tiled.providers.base import Link, Outcome, Rule
from tiled.providers.mlx5.layout import INLINE_SEG, MAX_INLINE_FRAME
from tiled.providers.mlx5.probe import find_port
from tiled.providers.mlx5.selftest.by_pyverbs import send_by_pyverbs
from tiled.providers.mlx5.selftest.frames import MORE_FRAGMENTS, Datagram, packed
from tiled.providers.mlx5.selftest.ours import OurQueues, open_ours
from tiled.providers.mlx5.selftest.witness import open_witness
from tiled.rdma.library import pyverbs
from tiled.rdma.verbs import SEND_INLINE, SEND_IP_CSUM

# From the ranges set aside for benchmarks (RFC 2544 and RFC 5180).
SOURCE, TARGET, OTHER = "198.19.255.1", "198.19.255.2", "198.19.255.3"
SOURCE6, TARGET6 = "2001:2::1", "2001:2::2"
FIRST_PORT, LAST_PORT = 40001, 40006
HEADERS: Final = 42
FLOWS: Final = 200
RATE_SECONDS: Final = 0.3
CLOCK_TOLERANCE_NS: Final = 25_000_000


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


def expect(fact: object, otherwise: str) -> None:
    if not fact:
        raise Failed(otherwise)


def card_reads(request: bytes) -> dict[str, bytes]:
    """The fields of a send request that do not name its queue, its index or its memory."""
    header = int.from_bytes(request[28:30])
    rest = request[30 + header + 15 & ~15 :]
    count = int.from_bytes(rest[:4])
    return {
        "modifier and opcode": request[0:4:3],
        "segments": request[7:8],
        "flags": request[8:16],
        "offloads": request[16:28],
        "inline header": request[28 : 30 + header],
        "data": rest[: 4 + (count ^ INLINE_SEG if count & INLINE_SEG else 0)],
    }


class SelfTest:
    """The card loops a frame back only to another context, so each party has its own."""

    def __init__(self, stack: ExitStack, link: Link) -> None:
        self._link = link
        self._sender = stack.enter_context(open_witness(link))
        self.ours = stack.enter_context(open_ours(link, tiles=2))
        self._compressing, self._striding = (
            stack.enter_context(open_ours(link, tune="rate", striding=each))
            for each in (False, True)
        )
        self._witness = stack.enter_context(open_witness(link))
        self._witness.catch(SOURCE)
        self._witness.catch(SOURCE6)
        self._capabilities = self.ours.card.capabilities
        self._datagram = Datagram(link.mac, SOURCE, TARGET, FIRST_PORT)
        self._rule = Rule(packed(TARGET), FIRST_PORT, LAST_PORT, link.mac)
        ends = {"tunnel_local": packed(TARGET), "tunnel_remote": packed(SOURCE)}
        self._tunnel_rule = replace_rule(self._rule, tunnel_key=7, **ends)

    def _frame(self, **changes: object) -> bytes:
        return bytes(replace(self._datagram, **changes))  # type: ignore[arg-type]

    def _of_every_size(self) -> list[bytes]:
        longest, noise = self._link.mtu + 14, random.Random(1)
        sizes = {*range(60, MAX_INLINE_FRAME + 20, 7), MAX_INLINE_FRAME, 1024, longest}
        payloads = (noise.randbytes(size - HEADERS) for size in sorted(sizes) if size <= longest)
        return [self._frame(payload=payload) for payload in payloads]

    def _is_ours(self, frame: bytes) -> bool:
        """Send a frame, and see who gets it."""
        self._sender.send([frame])
        deadline = time.monotonic() + 2
        while time.monotonic() < deadline:
            if self.ours.receive(1, 0):
                return True
            if self._witness.receive(1, 0.001):
                return False
        raise Failed("a frame reached neither our rules nor libmlx5's")

    def _expect_steering(self, cases: dict[str, tuple[bytes, bool]]) -> str:
        wrong = [name for name, (frame, ours) in cases.items() if self._is_ours(frame) != ours]
        expect(not wrong, f"steered wrongly: {', '.join(wrong)}")
        return ", ".join(cases)

    def loopback(self) -> str:
        frames = self._of_every_size()
        self._sender.send(frames)
        expect(
            self._witness.receive(len(frames)) == frames,
            "libmlx5's own frames do not come back, so nothing else can be checked. The link "
            "must be up, and the card must allow local loopback",
        )
        return f"libmlx5 to libmlx5, {len(frames)} sizes"

    def requests(self) -> str:
        offloads = (0, SEND_CHECKSUM) if self._capabilities.checksums else (0,)
        for size in 60, MAX_INLINE_FRAME, MAX_INLINE_FRAME + 1:
            for flags in offloads:
                frame = self._frame(payload=bytes(range(size - HEADERS)))
                self.ours.send([frame], flags)
                inline = SEND_INLINE if size <= MAX_INLINE_FRAME else 0
                self._sender.send([frame], inline | (SEND_IP_CSUM if flags else 0))
                ours, theirs = self.ours.last_wqe(), self._sender.last_wqe()
                expect(
                    card_reads(ours) == card_reads(theirs),
                    f"ours is {ours.hex()}, and libmlx5's is {theirs.hex()}",
                )
                expect(self._witness.receive(2) == 2 * [frame], "a frame was lost or changed")
        return "equal to libmlx5's, inline and by address"

    def send(self) -> str:
        frames = self._of_every_size()
        for batch in frames, *([frame] for frame in frames):
            self.ours.send(batch)
            expect(self._witness.receive(len(batch)) == batch, "a frame was lost or changed")
        return f"60 to {len(frames[-1])} bytes, alone and in a batch"

    def receive(self) -> str:
        self.ours.steer([self._rule])
        frames = self._of_every_size()
        self._sender.send(frames)
        received = [frame.data for frame in self.ours.receive(len(frames))]
        expect(received == frames, f"{len(received)} of {len(frames)} came, or one was changed")
        return f"60 to {len(frames[-1])} bytes"

    def pyverbs(self) -> str:
        try:
            package = pyverbs()
        except ResourceError as error:
            raise Skipped(str(error)) from None
        self.ours.steer([self._rule])
        frames, clock_khz = self._of_every_size(), self._capabilities.clock_khz
        try:
            theirs = send_by_pyverbs(package, find_port(self._link), frames, 10.0)
        except package.Error as error:
            raise Failed(f"pyverbs cannot use the card: {error}") from None
        received = [frame.data for frame in self.ours.receive(len(frames))]
        expect(received == frames, f"{len(received)} of {len(frames)} came, or one was changed")
        expect(
            clock_khz in (0, theirs), f"we read a clock of {clock_khz} kHz, and pyverbs {theirs}"
        )
        return "its frames arrive, and it reads the same clock rate"

    def steering(self) -> str:
        ipv6 = replace_rule(self._rule, address=packed(TARGET6))
        self.ours.steer([self._rule, ipv6])
        ports = range(FIRST_PORT - 1, LAST_PORT + 2)
        wrong = [p for p in ports if self._is_ours(self._frame(port=p)) != (p in ports[1:-1])]
        expect(not wrong, f"ports {wrong} were steered wrongly for {FIRST_PORT}-{LAST_PORT}")
        cases = {
            "another address": (self._frame(destination=OTHER), False),
            "IPv6": (self._frame(source=SOURCE6, destination=TARGET6), True),
        }
        seen = self._expect_steering(cases | {"a tagged frame": (self._frame(vlan=5), False)})
        self.ours.steer([ipv6])
        return f"a port range, {seen}, " + self._expect_steering(
            {"removal": (self._frame(), False)}
        )

    def vlans(self) -> str:
        self.ours.steer([replace_rule(self._rule, vlan=5)])
        cases = {
            "its VLAN": (self._frame(vlan=5), True),
            "another": (self._frame(vlan=6), False),
            "none": (self._frame(), False),
        }
        seen = self._expect_steering(cases)
        self.ours.send([self._frame(vlan=6)])
        expect(self._witness.receive(1) == [self._frame(vlan=6)], "a tagged frame was not sent")
        return f"{seen}; sending"

    def _spread(self, rule: Rule, gre_key: int) -> str:
        self.ours.steer([rule])
        frames = [self._frame(source_port=1024 + flow, gre_key=gre_key) for flow in range(FLOWS)]
        self._sender.send(2 * frames)
        received = self.ours.receive(2 * FLOWS)
        expect(len(received) == 2 * FLOWS, f"{len(received)} of {2 * FLOWS} frames came")
        homes = {(frame.data, frame.tile) for frame in received}
        expect(len(homes) == FLOWS, "a flow went to both tiles")
        shares = Counter(tile for _, tile in homes)
        detail = f"{FLOWS} flows, {shares[0]} and {shares[1]} to two tiles"
        expect(min(shares[0], shares[1]) > FLOWS // 4, detail)
        return detail

    def spreading(self) -> str:
        return self._spread(self._rule, -1)

    def gre(self) -> str:
        if not self._capabilities.gre:
            raise Skipped("the card cannot look inside GRE; tunnels take the kernel path")
        spread = self._spread(self._tunnel_rule, 7)
        cases = {
            "another key": (self._frame(gre_key=8), False),
            "another port": (self._frame(gre_key=7, port=LAST_PORT + 1), False),
        }
        seen = self._expect_steering(cases)
        self.ours.steer([replace_rule(self._tunnel_rule, tunnel_key=-1)])
        unkeyed = self._expect_steering(
            {"a key where there is none": (self._frame(gre_key=0), False)}
        )
        return f"{spread}; {seen}, {unkeyed}"

    def checksums(self) -> str:
        if not self._capabilities.checksums:
            raise Skipped("the card has no checksum offload; the loop computes them")
        ipv6: dict[str, object] = {"source": SOURCE6, "destination": TARGET6}
        for changes in {}, ipv6:
            self.ours.steer([])
            self.ours.send([self._frame(checksums=False, **changes)], SEND_CHECKSUM)
            good = self._frame(**changes)
            expect(self._witness.receive(1) == [good], "the card filled in a wrong checksum")
            self.ours.steer(
                [replace_rule(self._rule, address=packed(TARGET6 if changes else TARGET))]
            )
            self._sender.send([good, good[:-1] + b"\xff"])
            verdicts = [bool(frame.flags & CHECKSUM_GOOD) for frame in self.ours.receive(2)]
            expect(verdicts == [True, False], f"a good and a bad frame were judged {verdicts}")
        return "filled in and verified, IPv4 and IPv6"

    def timestamps(self) -> str:
        if not self._capabilities.clock_khz:
            raise Skipped("the card's clock cannot be read; the loop takes the time")
        self.ours.steer([self._rule])
        self.ours.check()
        before = time.time_ns()
        self._sender.send([self._frame()])
        received, after = self.ours.receive(1), time.time_ns()
        expect(received and received[0].flags & HARDWARE_TIME, "no plausible timestamp came")
        stamp = received[0].timestamp
        detail = (
            f"{(stamp - before) / 1e3:.0f} µs into a round trip of {(after - before) / 1e3:.0f}"
        )
        expect(before - CLOCK_TOLERANCE_NS < stamp < after + CLOCK_TOLERANCE_NS, detail)
        return detail

    def fragments(self) -> str:
        self.ours.steer([self._rule])
        cases = {"a first one": MORE_FRAGMENTS, "a later one": 9}
        seen = self._expect_steering(
            {name: (self._frame(fragment=field), False) for name, field in cases.items()}
        )
        return f"left to the kernel: {seen}"

    def wake_up(self) -> str:
        self._witness.arm()
        self._sender.send([self._frame()])
        expect(self._witness.wait(2), "libmlx5 is not woken either: check the card's interrupts")
        self.ours.steer([self._rule])
        for turn in range(6):  # past the wrap of the two-bit sequence number
            expect(self.ours.arm() and not self.ours.wait(0.002), "woken with no frame")
            self.ours.arm()
            self._sender.send([self._frame()])
            expect(self.ours.wait(2), f"not woken on turn {turn}")
            expect(self.ours.receive(1), "woken, but the frame did not come")
        return "6 times out of 6"

    def _need(self, ours: OurQueues, offload: str) -> None:
        if offload not in ours.card.offloads:
            raise Skipped(f"the card has no {offload}")

    def _receive_bursts(self, ours: OurQueues) -> str:
        """Only frames that come close together are compressed, so they are sent in batches."""
        frames, laps = self._of_every_size(), 120
        ours.steer([self._rule])
        try:
            for lap in range(laps):
                self.ours.send(frames)
                received = [frame.data for frame in ours.receive(len(frames))]
                expect(received == frames, f"a frame of burst {lap} was lost or changed")
        finally:
            ours.steer([])
        return f"{laps} bursts of 60 to {len(frames[-1])} bytes"

    def compression(self) -> str:
        self._need(self._compressing, "compressed completions")
        detail, sessions = (
            self._receive_bursts(self._compressing),
            self._compressing.queues[0].sessions,
        )
        if not sessions:
            raise Skipped(
                f"{detail} came, but the card compressed none: it does so when it is busy"
            )
        return f"{detail}, in {sessions} sessions"

    def strides(self) -> str:
        self._need(self._striding, "striding queues")
        return self._receive_bursts(self._striding)

    def multi_packet(self) -> str:
        self._need(self._striding, "multi-packet sends")
        frames, laps = self._of_every_size(), 40
        for _ in range(laps):
            self._striding.send(frames)
            expect(self._witness.receive(len(frames)) == frames, "a frame was lost or changed")
        return f"{laps} batches, inline and by address"

    def blueflame(self) -> str:
        self._need(self.ours, "BlueFlame")
        for frame in self._of_every_size():
            self.ours.send([frame])
            expect(self._witness.receive(1) == [frame], "a frame was lost or changed")
        return "lone requests of one to four blocks"

    def send_ring(self) -> str:
        self._need(self.ours, "sends from send rings")
        frames = [each for each in self._of_every_size() if len(each) > MAX_INLINE_FRAME]
        self.ours.lend(frames, HEADERS)
        expect(self._witness.receive(len(frames)) == frames, "a frame was lost or changed")
        return "headers inline, and payloads from read-only memory"

    def rate(self) -> str:
        with open_ours(self._link) as receiver:
            receiver.steer([self._rule])
            began = time.perf_counter()
            count = self.ours.pump(receiver, self._frame(), 1 << 62, RATE_SECONDS)
            elapsed = time.perf_counter() - began
            self.ours.send([])
            receiver.check()
        expect(count, "no frame came")
        return f"{count / elapsed:,.0f} frames a second, sent and received on one core"

    def _settle(self) -> None:
        """Whatever a check left behind must not fail the next."""
        self.ours.steer([])
        self.ours.receive(1 << 20, 0)
        self._witness.receive(1 << 20, 0)

    def _run(self, check: Callable[[], str]) -> Outcome:
        name = check.__name__.replace("_", "-")
        try:
            self._settle()
            return Outcome(name, "ok", check())
        except Skipped as reason:
            return Outcome(name, "skipped", str(reason))
        except (Failed, TiledError) as reason:
            return Outcome(name, "FAILED", str(reason))

    def run(self) -> Iterator[Outcome]:
        yield (first := self._run(self.loopback))
        if first.result == "ok":
            yield from map(self._run, self._checks())

    def _checks(self) -> Sequence[Callable[[], str]]:
        moving = self.requests, self.send, self.receive, self.pyverbs
        steering = self.steering, self.vlans, self.spreading, self.gre, self.fragments
        offloads = self.checksums, self.timestamps, self.wake_up, *self._of_the_bus()
        return *moving, *steering, *offloads, self.rate

    def _of_the_bus(self) -> Sequence[Callable[[], str]]:
        return self.compression, self.strides, self.multi_packet, self.blueflame, self.send_ring

    def run_again(self) -> Iterator[Outcome]:
        """Those that use what a worker does after its sandbox has closed. They open nothing."""
        return map(self._run, (self.steering, *self._of_the_bus()))
