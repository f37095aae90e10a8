"""tiled under the kernel's own mlx5 drivers, on the model of a ConnectX."""

import json
import os
import signal
import socket
from contextlib import ExitStack, contextmanager
from socket import AF_INET, AF_INET6

import pytest

from tests.daemon.test_echo import NOISE, exchange, payloads
from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.freezing import freeze
from tests.support.netns import Namespace
from tests.support.rig import HOST, PEER
from tests.support.rig_card import MODELS, card_rig
from tests.support.waiting import wait_until
from tests.vm.test_cards import (
    PATIENCE,
    TO,
    check_host,
    echo_all,
    echoing,
    longest_fast,
    mode_of,
    wait_for_echoes,
)
from tiled.abi.protocol import Attach
from tiled.client.channel import Channel
from tiled.client.connection import Connection
from tiled.client.port import Port
from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.providers.mlx5.probe import link_named
from tiled.providers.mlx5.selftest.ours import open_ours
from tiled.providers.mlx5.trial import try_card

pytestmark = [pytest.mark.timeout(1500), pytest.mark.parametrize("card", MODELS)]
TUNES = pytest.mark.parametrize("tune", ["latency", "rate"])
GROUP, BAD_RESOURCE, PROTECTION_ERROR = "239.1.1.1", 5, 4


def interface_of(daemon):
    return daemon.status()["interfaces"][0]


def events_of(daemon):
    return {name: count for name, count in daemon.status()["tiles"][0]["events"].items() if count}


def idle_objects(rig):
    """What the drivers keep in the card. mlx5_ib makes some of it at its first use."""
    with rig.host.entered(), open_ours(link_named("eth0"), depth=64):
        pass
    return rig.nic.objects()


def wait_for_objects(rig, wanted):
    wait_until(lambda: rig.nic.objects() == wanted, PATIENCE, lambda: (wanted, rig.nic.objects()))


def test_the_self_test_passes(card):
    with card_rig(card) as rig:
        before = idle_objects(rig)
        done = rig.host.run(*TILED, "selftest", "eth0", "--json", timeout=900, check=False)
        assert done.returncode == 0, done.stdout + done.stderr
        checks = json.loads(done.stdout)["checks"]
        lacks = {each["check"] for each in checks if each["result"] != "ok"}
        assert lacks == (set() if rig.nic.profile.multi_packet else {"multi-packet"})
        assert rig.nic.counters()["blueflame"]
        wait_for_objects(rig, before)
        check_host(rig)


@TUNES
def test_auto_takes_the_card_and_echoes_beside_the_hosts_own_traffic(card, tune):
    with card_rig(card, provider="auto", tune=tune, striding=True) as rig:
        check_host(rig)
        before = idle_objects(rig)
        with running(rig, max_datagram=4000) as daemon, echoing(daemon):
            interface = interface_of(daemon)
            assert interface["provider"] == "mlx5", daemon.log
            assert (interface["mode"] == "inline-header") == bool(rig.nic.profile.inline_header)
            assert ("striding queues" in interface["offloads"]) == (tune == "rate")
            for family in AF_INET6, AF_INET:
                wait_for_echoes(rig, daemon, family)
            first = daemon.settled_books()
            with rig.peer.socket() as client, rig.peer.socket(AF_INET6) as client6:
                echo_all(daemon, client, [*payloads(2000, 1472)])
                exchange(client6, (HOST[AF_INET6], PORT), [NOISE[:1452]], 1)
                check_host(rig)
                last = daemon.settled_books()
                exchange(client, TO, [NOISE[:4000]], 1)  # in fragments
                exchange(client6, (HOST[AF_INET6], PORT), [NOISE[:4000]], 1)
            assert (last.rx_packets - first.rx_packets) == {"fast": 2001}
            assert (last.tx_packets - first.tx_packets)["fast"] > 0.99 * 2001
            last = daemon.settled_books()
            assert not (last.rx_dropped + last.tx_dropped + last.upstream_dropped)
            assert not events_of(daemon)  # such as a send ring that could not be pinned
        wait_for_objects(rig, before)
        check_host(rig)


def test_rules_leave_other_vlans_and_tunnels_alone_and_multicast_comes_once(card):
    """A container has the host's MAC, address and port on VLAN 5, and again in a keyed tunnel."""
    with card_rig(card, provider="mlx5") as rig, Namespace() as container, ExitStack() as stack:
        host, peer, here, there = rig.host, rig.peer, HOST[AF_INET], PEER[AF_INET]
        far = stack.enter_context(Namespace())
        host.ip(
            f"link add link eth0 name five netns {container.path} type vlan id 5",
            "link add link eth0 name six address 02:00:00:00:06:01 up type vlan id 6",
            "address add 198.51.100.1/24 dev six",
            f"link add plain up type gre local {here} remote {there}",
            "address add 203.0.113.1/24 dev plain",
            f"link add keyed type gre local {here} remote {there} key 0",
            f"link set keyed netns {container.path}",
        )
        peer.ip(
            f"link add link wire0 name five netns {far.path} type vlan id 5",
            "link add link wire0 name six up type vlan id 6",
            "address add 198.51.100.2/24 dev six",
            f"link add plain up type gre local {there} remote {here}",
            "address add 203.0.113.2/24 dev plain",
            f"link add keyed type gre local {there} remote {here} key 0",
            f"link set keyed netns {far.path}",
        )
        for side, number in (container, 1), (far, 2):
            side.ip("link set five up", f"address add 192.0.2.{number}/24 dev five")
            side.ip("link set keyed up", f"address add 203.0.113.{number}/24 dev keyed")
        channels = [
            {"name": "test", "ports": [PORT]},
            {"name": "group", "ports": [PORT + 1], "groups": [GROUP], "interface": "six"},
        ]
        daemon = stack.enter_context(running(rig, channels))
        channel, group = (stack.enter_context(daemon.attach(name)) for name in ("test", "group"))
        theirs, client = (stack.enter_context(side.socket()) for side in (container, far))
        sender, local = (stack.enter_context(side.socket()) for side in (peer, host))
        theirs.bind(("", PORT))
        for address in here, "203.0.113.1":
            client.sendto(b"the container's", (address, PORT))
            assert theirs.recv(99) == b"the container's"
            sender.sendto(b"ours", (address, PORT))
            assert channel.recvfrom(timeout=PATIENCE)[0] == b"ours"

        for each, address in (local, "198.51.100.1"), (sender, "198.51.100.2"):
            each.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address))
        with peer.socket() as listener:  # the card has turned a frame round once that has it
            listener.bind((GROUP, PORT + 1))
            membership = socket.inet_aton(GROUP) + socket.inet_aton("198.51.100.2")
            listener.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
            with host.entered(), open_ours(link_named("eth0"), depth=64):  # so loopback is on
                local.sendto(b"from here", (GROUP, PORT + 1))
                assert listener.recv(99) == b"from here"
        assert group.recvfrom(timeout=PATIENCE)[0] == b"from here"
        sender.sendto(b"from afar", (GROUP, PORT + 1))
        assert group.recvfrom(timeout=PATIENCE)[0] == b"from afar"
        books = daemon.settled_books()
        assert (books.rx_packets, books.rx_dropped) == ({"fast": 3, "kernel": 1}, {})


@contextmanager
def frozen_with_a_backlog(rig, daemon, count):
    """The daemon is stopped, and so many frames wait in its queue. Yields its worker's pid."""
    worker, supervisor = daemon.worker_pid(), daemon.process.pid
    for pid in supervisor, worker:  # the supervisor would replace a worker that hangs
        freeze(pid)
    try:
        with rig.peer.socket() as client:
            for _ in range(count):
                client.sendto(NOISE[:1400], TO)
        rig.peer.run("ping", "-c1", "-w20", HOST[AF_INET])  # the cable keeps the order
        yield worker
    finally:
        for pid in worker, supervisor:
            if os.path.exists(f"/proc/{pid}"):
                os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(("tune", "victim"), [("latency", "daemon"), ("rate", "card")])
def test_after_each_fault_tiled_is_back_and_every_frame_and_object_is_accounted_for(
    card, tune, victim
):
    def kill_worker(worker):
        os.kill(worker, signal.SIGKILL)

    def kill_supervisor(worker):
        daemon.stop(signal.SIGKILL)
        wait_for_objects(rig, idle)
        check_host(rig)
        daemon.start()

    def flap(worker):
        for plugged in False, True:
            rig.cable(plugged)
            wait_until(lambda p=plugged: ("NO-CARRIER" not in rig.host.ip("link show eth0")) == p)

    def reset_firmware(worker):
        rig.reset_firmware()

    def unbind(worker):
        with rig.unbound():
            assert rig.nic.objects() == {}

    def accounted():
        books = daemon.books()
        return books.published + books.rx_dropped.total()

    with (
        card_rig(card, provider="mlx5", tune=tune, striding=True, rx_depth=256) as rig,
        prepared(rig) as daemon,
    ):
        idle = idle_objects(rig)
        daemon.start()
        with echoing(daemon, reconnect=10 * PATIENCE):
            wait_for_echoes(rig, daemon)
            serving = rig.nic.objects()
            faults = {
                "daemon": (kill_worker, kill_supervisor),
                "card": (flap, reset_firmware, unbind),
            }
            for fault in faults[victim]:
                lost = daemon.settled_books().rx_dropped["restart"]
                before = accounted()
                with frozen_with_a_backlog(rig, daemon, 100) as worker:
                    fault(worker)
                wait_until(lambda b=before: accounted() == b + 100, 2 * PATIENCE, daemon.books)
                lost = daemon.books().rx_dropped["restart"] - lost
                print(f"{fault.__name__}: {100 - lost} delivered, {lost} counted")
                assert lost == {kill_worker: 100, kill_supervisor: 100, flap: 0}.get(fault, lost)
                wait_for_echoes(rig, daemon)
                daemon.settled_books()
                wait_for_objects(rig, serving)
                check_host(rig)
        assert (daemon.stop(), "Traceback" in daemon.log) == (0, False)
        wait_for_objects(rig, idle)


def test_overruns_errors_and_full_tables_are_counted_and_survived(card):
    with card_rig(card, provider="mlx5", rx_depth=64) as rig, running(rig) as daemon:
        with echoing(daemon), rig.peer.socket() as client:
            wait_for_echoes(rig, daemon)
            before = daemon.settled_books().received
            with frozen_with_a_backlog(rig, daemon, 100):
                pass
            wait_until(
                lambda: daemon.books().upstream_dropped == {"card_no_buffer": 36}, what=daemon.books
            )
            assert daemon.settled_books().received == before + 64

            rig.peer.ip("link set wire0 mtu 2000")
            client.sendto(bytes(1900), TO)
            wait_until(
                lambda: daemon.books().upstream_dropped["card_error"] == 1, what=daemon.books
            )
            rig.peer.ip("link set wire0 mtu 1500")

            rig.nic.limit_flow_entries(more=0)
            with daemon.bind(PORT + 1) as late:
                rig.nic.limit_flow_entries()
                client.sendto(b"by the kernel path", (HOST[AF_INET], PORT + 1))
                assert late.recvfrom(timeout=PATIENCE)[0] == b"by the kernel path"
            assert events_of(daemon)["rule_refused"] and "left to the kernel path" in daemon.log

            worker = daemon.worker_pid()
            rig.nic.fail_request(direction="receives", syndrome=PROTECTION_ERROR)
            client.sendto(b"it breaks the queue", TO)
            wait_until(lambda: daemon.worker_pid() not in (worker, None), PATIENCE)
            wait_for_echoes(rig, daemon)
            assert "a receive failed with local_protection_error" in daemon.log
            assert daemon.settled_books().rx_dropped == {"card_error": 1}


def test_a_card_that_refuses_a_command_is_passed_over_by_auto(card):
    with card_rig(card, provider="auto") as rig:
        rig.nic.refuse(command="create_rqt", status=BAD_RESOURCE)
        try:
            with running(rig) as daemon, echoing(daemon):
                assert interface_of(daemon)["provider"] == "xdp"
                assert "not using mlx5" in daemon.log and "cannot make the queues" in daemon.log
                wait_for_echoes(rig, daemon)
        finally:
            rig.nic.refuse(command="create_rqt", status=0)


def test_a_card_that_lacks_a_capability_is_refused_by_name(card):
    with card_rig(card, provider="mlx5") as rig:
        try:
            with rig.unbound():
                rig.nic.change_capabilities(log_max_rqt_size=0)
            with prepared(rig) as daemon:
                daemon.launch()
                assert daemon.process.wait(4 * PATIENCE) == 1
                assert 'set provider = "xdp"' in daemon.log and "Traceback" not in daemon.log
            with rig.host.entered(), pytest.raises(ResourceError, match="did not pass the check"):
                try_card(link_named("eth0"), InterfaceConfig("eth0"))
        finally:
            with rig.unbound():
                rig.nic.change_capabilities()


@pytest.mark.parametrize("mtu", [1500, 9000])
def test_af_xdp_is_fast_with_right_checksums_while_another_channel_is_captured(card, mtu):
    """The peer's kernel verifies each checksum. Both channels' frames share the card's requests."""
    channels = [{"name": name, "ports": [port]} for name, port in (("test", PORT), ("seen", 9001))]
    longest = longest_fast(card, mtu)
    with card_rig(card, mtu=mtu) as rig, running(rig, channels) as daemon, ExitStack() as stack:
        assert interface_of(daemon)["mode"] == mode_of(card, mtu)
        stack.enter_context(
            Channel(Port(Connection(daemon.run_dir, Attach("seen", "capture"), 0, 0)))
        )
        with echoing(daemon), rig.peer.socket() as client:
            wait_for_echoes(rig, daemon)
            before = daemon.settled_books()
            echo_all(daemon, client, [*payloads(500, longest), NOISE[:longest]])
        senders = [stack.enter_context(daemon.attach(name)) for name in ("seen", "test")]
        with rig.peer.socket() as client:
            client.bind((PEER[AF_INET], 7))
            for sender in senders:
                sender.sendto(b"so that the tile knows the flow", client.getsockname())
                client.recv(99)
            for turn in range(10):
                with frozen_with_a_backlog(rig, daemon, 0):  # so that they make one batch
                    for sender in senders[:: 1 if turn % 2 else -1]:
                        for number in range(10):
                            sender.sendto(NOISE[: 300 + number], client.getsockname())
                assert sorted(len(client.recv(999)) for _ in range(20)) == sorted(
                    2 * [*range(300, 310)]
                )
        after = daemon.settled_books()
        assert (after.rx_packets - before.rx_packets)["fast"] > 0.99 * 501
        assert (after.tx_packets - before.tx_packets)["fast"] > 0.99 * 703
        check_host(rig, mtu)
