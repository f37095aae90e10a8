"""The three examples, as their docstrings say to run them."""

import re
import socket
import struct
import subprocess
import sys

import pytest

from tests.handlers import EXAMPLES, installed
from tests.support.daemon import PORT, running
from tests.support.needs import need_tool
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

TO = HOST[socket.AF_INET]


def channel_with(name, example, function, **keys):
    return [{"name": name, "handler": f"{installed(EXAMPLES / example)}:{function}", **keys}]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_chronyd_accepts_the_ntp_servers_answers(provider, tmp_path):
    channels = channel_with("ntp", "handler_ntp.py", "answer", ports=123)
    with rig_for(provider) as rig, running(rig, channels) as daemon:
        directives = f"server {TO} iburst minpoll -4 maxpoll -4", f"pidfile {tmp_path}/pid"
        # With -Q it only prints the offset, and never sets the clock.
        done = rig.peer.run(need_tool("chronyd"), "-Q", "-u", "root", "-t", "40", *directives)
        offset = re.search(r"System clock wrong by (\S+) seconds \(ignored\)", done.stderr)
        assert offset and abs(float(offset[1])) < 1, done.stderr
        shown = rig.host.run(sys.executable, EXAMPLES / "handler_ntp.py", env=daemon.environment)
        assert int(shown.stdout.split()[1]) == daemon.settled_books().sent >= 3


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_consumer_steers_the_filter_of_symbols(provider):
    channels = channel_with("quotes", "handler_symbols.py", "by_symbol", ports=PORT)
    with rig_for(provider) as rig, running(rig, channels) as daemon, rig.peer.socket() as feed:
        for turn, symbol in enumerate((4021, 17), 1):
            command = sys.executable, EXAMPLES / "handler_symbols.py", str(symbol)
            options = {"env": daemon.environment, "stdout": subprocess.PIPE, "text": True}
            with rig.host.popen(*command, **options) as consumer:
                try:
                    assert consumer.stdout.readline() == "ready\n"
                    for each in sorted((17, 18, 4021), key=symbol.__eq__):
                        feed.sendto(struct.pack(">HI", each, 995), (TO, PORT))
                    assert consumer.stdout.readline() == f"{symbol} 995 ({2 * turn} unwanted)\n"
                finally:
                    consumer.kill()
            wait_until(lambda: not daemon.consumers())


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_relay_sends_unicast_on_to_a_group(provider):
    with rig_for(provider) as rig:
        keys = {"ports": PORT, "interface": rig.interface, "multicast_ttl": 4}
        channels = channel_with("relay", "handler_relay.py", "relay", **keys)
        with running(rig, channels) as daemon, rig.peer.socket() as member:
            member.bind(("", 9001))
            group = socket.inet_aton("239.1.2.3") + socket.inet_aton(PEER[socket.AF_INET])
            member.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, group)
            member.settimeout(20)
            for number in range(50):
                member.sendto(b"quote %d" % number, (TO, PORT))
                assert member.recvfrom(100) == (b"quote %d" % number, (TO, PORT))
            assert daemon.settled_books().tx_packets == {rig.path: 50}
