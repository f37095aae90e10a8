"""Input past a limit is refused before it is expanded, under a cap on CPU time and memory."""

import itertools
import socket
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiled
from tests.support.daemon import PORT, prepared, running
from tests.support.rig import HOST, veth_rig
from tests.support.traffic import LOOPBACK, numbered, read_all, send_numbers
from tiled.config.ranges import Ranges

# The caps count from after the imports. Past one, the kernel ends the process.
CAPPED = """
import itertools, resource, signal, sys, tiled, tiled.config, tiled.client.channel
from tiled.config import channel_from, from_dict
tiled.client.calls.library()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
def bind(*ports, **keys):
    tiled.bind(*ports, run_dir=sys.argv[1], **keys)
for call in sys.argv[2:]:
    signal.setitimer(signal.ITIMER_PROF, 1.0)
    try:
        eval(call)
    except tiled.ConfigError as error:
        print(error)
    else:
        sys.exit(f"{call} was not refused")
"""
TOO_MUCH = [
    "channel_from({'name': 'c', 'ports': [1, 2], 'groups': ['239.0.0.0/20'] * 5000})",
    "channel_from({'name': 'c', 'ports': '1-2', "
    "'groups': [f'239.0.0.0+{n}' for n in range(4096)]})",
    "channel_from({'name': 'c', 'ports': ['1-4096'] * 16000 + [5000]})",
    "channel_from({'name': 'c', 'ports': '1-16', 'groups': 'ff05::/116', "
    "'interface': [*'abcdefgh']})",
    "channel_from({'name': 'c', 'ports': 1, 'sources': ['192.0.2.1'] * 90_000})",
    "channel_from({'name': 'c', 'ports': 1, 'allow': ['root'] * 90_000})",
    "from_dict({'channel': [{'name': f'c{n}', 'ports': n + 1, 'groups': '239.0.0.0/20'}"
    " for n in range(2000)]})",
    "from_dict({'channel': [{'name': f'c{n}', 'ports': '1-4096'} for n in range(2000)]})",
    "bind(range(10**12))",
    "bind(itertools.repeat(1))",
    "bind(1, groups=range(10**12))",
    "bind(1, groups=['x' * 200] * 10_000)",
    "bind([9100, 9101], groups=['239.0.0.0/20'] * 5000)",
]


def test_too_much_is_refused_within_a_second_and_200_mb(host):
    with running(host) as daemon:
        said = host.run(sys.executable, "-c", CAPPED, daemon.run_dir, *TOO_MUCH).stdout.splitlines()
    assert len(said) == len(TOO_MUCH) and all("limit" in line for line in said), said


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 8))))
def test_ranges_give_each_number_once_and_in_the_order_written(written):
    ranges, wanted = Ranges(), [range(start, start + count) for start, count in written]
    new = [number for each in wanted for part in ranges.add(each) for number in part]
    assert new == list(dict.fromkeys(itertools.chain(*wanted)))


def test_a_bind_that_a_worker_could_not_map_is_refused(host):
    interfaces = [{"name": "lo", "provider": "socket", "tiles": 8}]
    with prepared(host, interfaces=interfaces, depth=256, max_datagram=1472) as daemon:
        popen = host.popen
        host.popen = lambda *command, **how: popen("prlimit", f"--as={1200 << 20}", *command, **how)
        worker, kept = daemon.start().worker_pid(), []
        with pytest.raises(tiled.ResourceError, match="ulimit -v"):
            while len(kept) < 12:
                kept.append(daemon.bind(depth=8192, max_datagram=1472))
        assert daemon.worker_pid() == worker and daemon.settled_books()
        for channel in kept:
            channel.close()


def bind_beside(host, address, option):
    made = host.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    made.setsockopt(socket.SOL_SOCKET, option, 1)
    try:
        made.bind((address, PORT))
    except OSError:
        made.close()
        raise
    return made


@pytest.mark.parametrize("groups", [[], ["239.1.1.1"]])
def test_no_other_socket_can_bind_a_channels_port(host, groups):
    with running(host, groups=groups, unicast=True, interface="lo", max_datagram=100) as daemon:
        daemon.bind(PORT, address="127.0.0.2", max_datagram=100).close()  # its own sockets can
        for address in "0.0.0.0", LOOPBACK, "::", "::1":
            for option in socket.SO_REUSEPORT, socket.SO_REUSEADDR:
                with pytest.raises(OSError, match="in use"):
                    bind_beside(host, address, option)


@pytest.mark.parametrize("address", [LOOPBACK, "::1"])
def test_a_socket_that_joins_the_sockets_of_several_tiles_gets_nothing(host, address):
    interfaces, six = [{"name": "lo", "provider": "socket", "tiles": 3}], ":" in address
    with (
        running(host, interfaces=interfaces, max_datagram=100) as daemon,
        daemon.attach() as channel,
    ):
        with bind_beside(host, "::" if six else "0.0.0.0", socket.SO_REUSEPORT):
            for number in range(90):
                with host.socket(socket.AF_INET6 if six else socket.AF_INET) as sender:
                    sender.sendto(numbered(number), (address, PORT))
            assert len(channel.recv_batch(minimum=90, timeout=20)) == 90
        assert all(tile["received"] for tile in daemon.status()["tiles"])


def test_an_interface_is_found_by_its_alternative_name():
    with veth_rig("xdp") as rig:
        rig.host.ip("link property add dev eth0 altname enp5s0f0np0-and-a-long-one")
        rig.interface = "enp5s0f0np0-and-a-long-one"
        with running(rig, interface=rig.interface) as daemon, daemon.attach() as channel:
            send_numbers(daemon, rig.peer, [1], HOST[socket.AF_INET])
            assert read_all(channel) == [1] and daemon.status()["interfaces"][0]["name"] == "eth0"
