"""A million routes: the time and memory to mirror them, the cost of a look-up among them, and how
soon a change is used."""

import ctypes
import random
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.harness import Result, compare, interleave
from tests.routing.mirrored import GATEWAY_MACS, Mirrored, mirrored, words
from tests.routing.traffic import change_ways_under_traffic
from tests.support.daemon import prepared, running
from tests.support.rig import Rig, veth_rig
from tiled.abi.routes import Query, Route
from tiled.jit import load
from tiled.jit.layout import address_of

ROUTES, FEW_ROUTES, CHURN = 1_000_000, 10, 100_000
# Roughly the Internet's mix of prefix lengths, with some host routes.
LENGTHS = {16: 1, 19: 3, 20: 4, 21: 5, 22: 12, 23: 10, 24: 60, 32: 5}
DESTINATIONS = 256  # few enough that their paths through the trie stay in cache
MANY_DESTINATIONS = 65536
LOOK_UPS = 1 << 19
MEGABYTES, MILLISECONDS = 300.0, 50.0


def add_routes(rig: Rig, count: int) -> list[str]:
    """Returns an address in each."""
    rng, prefixes = random.Random(1), dict[tuple[int, int], None]()
    while len(prefixes) < count:
        for length in rng.choices(list(LENGTHS), list(LENGTHS.values()), k=count - len(prefixes)):
            prefixes[rng.randrange(1 << 24, 127 << 24) & -1 << 32 - length, length] = None
    texts = [(socket.inet_ntoa(number.to_bytes(4)), length) for number, length in prefixes]
    lines = [f"neigh add {name} lladdr {mac} dev eth0" for name, mac in GATEWAY_MACS.items()]
    lines += [f"route add {a}/{n} via 192.0.2.{10 + i % 2}" for i, (a, n) in enumerate(texts)]
    rig.host.run("ip", "-batch", "-", input="\n".join(lines), timeout=600)
    return [address for address, _ in texts]


def megabytes_of(*pids: int) -> float:
    """Each shared page counts once."""
    lines = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids).splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def mirroring(rig: Rig, count: int, rounds: int) -> Iterator[Result]:
    sizes: list[float] = []
    meanwhile: list[int] = []

    def start_daemon() -> float:
        """From the command's start until the last route is in use. Datagrams flow meanwhile."""
        with prepared(rig) as daemon, rig.peer.socket() as server:
            server.bind(("", 7000))
            began = time.monotonic()
            with daemon.start().attach() as channel:
                while (routes := daemon.status()["routes"])["behind"]:
                    channel.sendto(b"meanwhile", ("192.0.2.2", 7000))
                    assert server.recv(100) == b"meanwhile"
                    time.sleep(0.01)
                took = time.monotonic() - began
            assert routes["entries"]["ipv4_routes"] >= count
            sizes.append(megabytes_of(daemon.process.pid, daemon.worker_pid()))
            meanwhile.append(daemon.books().kernel_path_reasons["mirror_behind"])
        return took

    def print_routes() -> float:
        began = time.monotonic()
        assert rig.host.popen("ip", "route", "show", stdout=subprocess.DEVNULL).wait() == 0
        return time.monotonic() - began

    times = interleave({"ours": start_daemon, "ip": print_routes}, rounds)
    notes = {"datagrams by the kernel path meanwhile, at least": min(meanwhile[1:])}
    name = f"start and mirror {count:,} routes"
    yield compare(name, "ip route show", *times.values(), unit="s", at_most=3, notes=notes)
    limits = [MEGABYTES] * len(sizes)
    yield compare(f"memory with {count:,} routes", "300 MB", sizes, limits, unit="MB", at_most=1)


def timer(view: Mirrored, addresses: list[str], count: int) -> Callable[[], float]:
    """Measures the ns of one whole look-up: rules, route, source and neighbour."""
    look_up, route = load("benchmarks.routes_loop").look_up, Route()
    chosen = random.Random(2).choices(addresses, k=count)
    queries = (Query * count)(*(Query(*words(address)) for address in chosen))

    def measure() -> float:
        began = time.thread_time_ns()
        fast = look_up(
            view.tables, ctypes.addressof(queries), count, LOOK_UPS // count, address_of(route)
        )
        assert fast == LOOK_UPS
        return (time.thread_time_ns() - began) / LOOK_UPS

    return measure


def looking_up(rig: Rig, addresses: list[str], rounds: int) -> Result:
    with veth_rig("xdp") as small, ExitStack() as stack:
        few = add_routes(small, FEW_ROUTES)
        views = [stack.enter_context(mirrored(each.host)) for each in (rig, small)]
        timers = {
            "many": timer(views[0], addresses, DESTINATIONS),
            "few": timer(views[1], few, DESTINATIONS),
        }
        many, base = interleave(timers, rounds).values()
        cold = timer(views[0], addresses, MANY_DESTINATIONS)()
    notes = {"destinations": DESTINATIONS, f"ns with {MANY_DESTINATIONS} destinations": cold}
    name, peer = f"look-up in {len(addresses):,} routes", f"look-up in {FEW_ROUTES} routes"
    return compare(name, peer, many, base, unit="ns", at_most=2, notes=notes)


def following() -> Result:
    with veth_rig("xdp") as rig, running(rig) as daemon, daemon.attach() as channel:
        changes = change_ways_under_traffic(rig, daemon, channel, CHURN)
        paths = daemon.settled_books().tx_packets
    assert not changes.strays()
    delays = sorted(delay / 1e6 for delay in changes.delays())
    notes = {"changes": len(delays), "median ms": delays[len(delays) // 2], **paths}
    name = f"slowest use of a new gateway or MAC while {CHURN:,} routes come and go"
    return compare(name, "50 ms", delays[-1:], [MILLISECONDS], unit="ms", at_most=1, notes=notes)


def run(quick: bool) -> Iterator[Result]:
    with veth_rig("xdp") as rig:
        addresses = add_routes(rig, ROUTES)
        yield from mirroring(rig, ROUTES, 1 if quick else 5)
        yield looking_up(rig, addresses, 5 if quick else 15)
    yield following()
