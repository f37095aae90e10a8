"""Under the rules of common tools, an open port is fast and a closed one gets nothing."""

from socket import AF_INET

import pytest

from tests.firewall.tools import TOOLS, ufw
from tests.firewall.twins import decisions
from tests.neighbour.network import drain
from tests.routing.traffic import echo_once, exchange_fast, reach_fast_path
from tests.support.daemon import running
from tests.support.providers import FAST, rig_for
from tests.support.rig import HOST, PEER

OPEN, CLOSED = 9000, 9001
CHANNELS = [{"name": "open", "ports": OPEN}, {"name": "closed", "ports": CLOSED}]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("tool", "provider"), [*((each, FAST[0]) for each in TOOLS), ("ufw", FAST[-1])]
)
def test_an_open_port_is_fast_and_a_closed_one_gets_nothing(tool, provider):
    start, opening = TOOLS[tool]
    with rig_for(provider) as rig, start(rig.host) as shell, running(rig, CHANNELS) as daemon:
        rig.host.ip(*(f"route add default via {each}" for each in PEER.values()))
        shell(opening.format(port=OPEN))
        with daemon.attach("open") as opened, daemon.attach("closed") as closed:
            for family, own in HOST.items():
                with rig.peer.socket(family) as client:
                    decisions(daemon)
                    reach_fast_path(daemon, client, (own, OPEN), opened)
                    before = daemon.settled_books()
                    for number in range(500):
                        client.sendto(b"let me in", (own, CLOSED))
                        echo_once(client, (own, OPEN), opened, b"%d" % number)
                    after = daemon.settled_books()
                    assert (after.rx_packets - before.rx_packets)["fast"] > 495
                    assert (after.tx_packets - before.tx_packets)["fast"] > 495
                    assert after.published - before.published == 500 and drain(closed, 0) == []

            local = (each for each in decisions(daemon)["open"] if "::1" in each["addresses"])
            assert {each["path"] for each in local} == {"fast"}
            rows = decisions(daemon)["closed"]
            for cure in {each["cure"] for each in rows if each["interface"] != "lo"} - {None}:
                assert cure.split()[0] in opening
                shell(cure)
            for family, own in HOST.items():
                with rig.peer.socket(family) as client:
                    exchange_fast(daemon, client, (own, CLOSED), closed, 5)


@pytest.mark.parametrize("provider", FAST)
def test_a_port_that_ufw_opens_to_a_small_network_is_fast_for_that_alone(provider):
    to = HOST[AF_INET], OPEN
    with rig_for(provider) as rig, ufw(rig.host) as shell, running(rig, CHANNELS) as daemon:
        shell(f"ufw allow proto udp from 192.0.2.0/28 to any port {OPEN}")
        rig.peer.ip(f"address add 192.0.2.16/24 dev {rig.wire}")
        with daemon.attach("open") as channel, rig.peer.socket() as inside:
            exchange_fast(daemon, inside, to, channel)
            with rig.peer.socket() as outside:
                outside.bind(("192.0.2.16", 7000))
                outside.sendto(b"unasked", to)
                assert drain(channel) == []
                channel.sendto(b"question", outside.getsockname())
                outside.sendto(b"answer", outside.recvfrom(100)[1])
                assert channel.recvfrom(timeout=20)[0] == b"answer"
