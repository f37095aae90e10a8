"""The model, seen by programs that are not ours, and how strict it is with ours."""

import socket
import subprocess
import time
from contextlib import suppress

import pytest

from tests.card.layout import HASH_DST_UDP, HASH_SRC_UDP, VERSION_SHIFT, Match, Target
from tests.mlx5 import inside
from tests.mlx5.bench import PATIENCE, V4
from tests.mlx5.remote import ROOT, remote
from tests.support.needs import need, need_tool
from tests.support.netns import Namespace
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until
from tiled import jit
from tiled.errors import ResourceError
from tiled.jit.layout import address_of
from tiled.providers.base import CardFault
from tiled.providers.mlx5.selftest.witness import open_witness
from tiled.rdma.verbs import SEND_INLINE

SCRIPT = ROOT / "scripts/with-virtual-nic"


def test_the_script_shows_ibv_devinfo_a_card_and_leaves_nothing_behind():
    with Namespace() as host:
        shown = host.run(SCRIPT, need_tool("ibv_devinfo")).stdout.split()
        assert {"mlx5_0", "PORT_ACTIVE", "Ethernet", "22.39.1002"} <= set(shown)
        done = host.run(SCRIPT, "sh", "-c", "ip -br link; echo $VIRTUAL_NIC; exit 7", check=False)
        assert done.returncode == 7
        assert "mlx0" in done.stdout and "wire0" in done.stdout
        assert not (ROOT / done.stdout.split()[-1]).exists()
        assert "mlx0" not in host.ip("link show")


def test_the_script_needs_only_a_user_namespace():
    unshare = need_tool("unshare"), "-rn"
    need(subprocess.run([*unshare, "true"]).returncode == 0, "user namespaces")
    assert b"mlx5_0" in subprocess.check_output([*unshare, SCRIPT, need_tool("ibv_devinfo")])


def test_the_script_says_what_is_wrong():
    with Namespace() as host:
        host.ip("link add mlx0 type veth peer name other")
        taken = host.run(SCRIPT, "true", check=False)
    assert taken.returncode == 1
    assert "both names free" in taken.stderr and "Traceback" not in taken.stderr
    assert subprocess.run([SCRIPT], capture_output=True).returncode == 2


def test_libmlx5s_own_post_and_poll_move_frames_both_ways(each_bench):
    bench = each_bench
    with remote(bench.rig, open_witness, bench.link) as witness:
        witness.catch(PEER[V4])
        incoming = bench.numbered(600)  # more than its queue holds
        bench.put_on_wire(incoming)
        assert witness.receive(600, PATIENCE) == incoming
        for flags, size in (0, 1514), (SEND_INLINE, 200):
            outgoing = [bench.outgoing(number, size) for number in range(300)]
            witness.send(outgoing, flags, PATIENCE)
            assert bench.take_from_wire(300) == outgoing


def test_libmlx5s_own_arming_gives_one_event_each_time(bench):
    with remote(bench.rig, open_witness, bench.link) as witness:
        witness.catch(PEER[V4])
        for turn in range(1, 10):
            witness.arm()
            assert not witness.wait(0.002)
            bench.put_on_wire(bench.numbered(3))
            assert witness.wait(PATIENCE) and len(witness.receive(3, PATIENCE)) == 3
            assert bench.nic.counters()["wake_ups"] == turn


def test_the_hash_gives_microsofts_published_value():
    key = "6d5a56da255b0ec24167253d43a38fb0d0ca2bcbae7b30b477cb2da38030f20c6a42b73bbeac01fa"
    target, match = Target(fields=3 | HASH_SRC_UDP | HASH_DST_UDP), Match()
    target.key[:] = bytes.fromhex(key)
    headers = match.outer
    headers.flags, headers.protocol = 4 << VERSION_SHIFT, 17
    headers.udp_src_port, headers.udp_dst_port = 2794, 1766
    headers.src_ip[12:], headers.dst_ip[12:] = (66, 9, 149, 187), (161, 142, 100, 80)
    engine = jit.load("tests.virtual_nic.engine")
    assert engine.flow_hash(address_of(target), address_of(match)) == 0x51CCC178


def test_frames_that_no_rule_takes_reach_the_host(bench):
    with bench.ours(), bench.rig.host.socket(kind=socket.SOCK_STREAM) as server:
        server.bind((HOST[V4], 9000))
        server.listen()
        with bench.rig.peer.socket(kind=socket.SOCK_STREAM) as client:
            client.connect((HOST[V4], 9000))
            client.sendall(b"over TCP, to the port that the rule takes for UDP")
            with server.accept()[0] as accepted:
                assert accepted.recv(8) == b"over TCP"


BAD_SENDS = {  # which byte of the request to spoil, and how
    "opcode": (3, 0x02, "local_queue_operation_error"),
    "index": (2, 0x01, "local_queue_operation_error"),
    "queue number": (6, 0x01, "local_queue_operation_error"),
    "too few segments": (7, 0x01, "local_length_error"),
    "too many segments": (7, 0x04, "local_queue_operation_error"),
    "key": (39, 0x01, "local_protection_error"),
    "address": (42, 0x01, "local_protection_error"),
    "length": (32, 0x01, "local_protection_error"),
}


def test_a_bad_send_request_gives_an_error_entry_and_no_frame(bench):
    for offset, bits, syndrome in BAD_SENDS.values():
        with bench.ours() as ours:
            bench.nic.behave(frozen=True)
            ours.post([bench.outgoing(1)])
            ours.do(inside.spoil_request, offset, bits)
            bench.nic.behave()
            with pytest.raises(CardFault, match=syndrome):
                ours.send([], timeout=PATIENCE)
    assert bench.nic.counters()["sent"] == 0


@pytest.mark.parametrize("each_bench", ["older"], indirect=True)
def test_a_card_that_needs_the_inline_header_insists(each_bench):
    with each_bench.ours() as ours, pytest.raises(CardFault, match="local_queue_operation_error"):
        each_bench.nic.behave(frozen=True)
        ours.post([each_bench.outgoing(1)])
        ours.do(inside.spoil_request, 29, 18 ^ 14)  # the Ethernet header alone is too little
        each_bench.nic.behave()
        ours.send([], timeout=PATIENCE)


def test_without_its_doorbell_or_its_record_nothing_is_sent(bench):
    for missed in "register", "sq_doorbell_record":
        with bench.ours() as ours, pytest.raises(CardFault, match="did not complete"):
            ours.do(inside.point_elsewhere, missed)
            ours.send([bench.outgoing(1)], timeout=0.1)
    assert bench.nic.counters()["sent"] == 0


def test_a_bad_receive_request_gives_an_error_entry(bench):
    for field, bits in ("lkey", 1), ("address", 1 << 30):
        with bench.ours() as ours, pytest.raises(CardFault, match="local_protection_error"):
            ours.do(inside.spoil_receive, field, bits)
            bench.put_on_wire(bench.numbered(1))
            ours.receive(1, PATIENCE)


def test_an_overrun_completion_queue_is_a_fatal_event(bench):
    with bench.ours(depth=64) as ours:
        ours.do(inside.point_elsewhere, "received.record")
        bench.put_on_wire(bench.numbered(65))
        assert len(ours.receive(64, PATIENCE)) == 64
        with pytest.raises(CardFault, match="completion_queue_error"):
            wait_until(ours.check)


def test_a_killed_programs_queues_and_rules_vanish(bench):
    with bench.ours() as ours, bench.socket() as kernel:
        assert bench.nic.counters()["rules"] == 1
        ours.process.kill()
        wait_until(lambda: not bench.nic.counters()["contexts"])
        assert (bench.nic.counters()["rules"], bench.nic.counters()["queues"]) == (0, 0)
        bench.put_on_wire([bench.datagram(b"for the kernel")])
        assert kernel.recv(99) == b"for the kernel"


def test_libmlx5_sends_a_lone_request_by_blueflame_unless_told_not_to(bench):
    for environment, fewest, most in ({"MLX5_POST_SEND_PREFER_BF": "0"}, 0, 0), ({}, 35, 40):
        with remote(bench.rig, open_witness, bench.link, environment=environment) as witness:
            witness.send([bench.outgoing(n, 300 + n) for n in range(40)], 0, PATIENCE)
        assert fewest <= bench.nic.counters()["blueflame"] <= most


def test_only_ioctl_works_once_the_credentials_have_changed(bench):
    for environment, rules in ({}, 1), ({"VIRTUAL_NIC_NO_IOCTL": "1"}, 0):
        with remote(bench.rig, open_witness, bench.link, environment=environment) as witness:
            witness.do(inside.give_up, "sys_admin")
            with suppress(ResourceError):
                witness.catch(PEER[V4])
            assert bench.nic.counters()["rules"] == rules


def test_a_value_outside_its_mask_is_refused(bench):
    with remote(bench.rig, open_witness, bench.link) as witness:
        with pytest.raises(ResourceError, match="Invalid argument"):
            witness.do(inside.add_a_rule_outside_its_mask)


def test_rings_count_as_locked_memory(bench):
    with pytest.raises(ResourceError, match="cannot make the queues"):
        with remote(bench.rig, inside.open_without, bench.link, "ipc_lock", 1820 << 10):
            pass


def test_two_rules_that_are_the_same_both_get_the_frame(bench):
    with bench.ours() as one, bench.ours() as other:
        bench.put_on_wire(bench.numbered(1))
        assert len(one.receive(1, PATIENCE)) == len(other.receive(1, PATIENCE)) == 1


def test_frames_turn_round_only_while_the_device_is_open_twice(bench):
    with bench.ours() as ours:
        ours.send(bench.numbered(1), timeout=PATIENCE)
        before = bench.nic.counters()
        with bench.ours(bench.rule(1, 1)) as other:
            other.send(bench.numbered(1), timeout=PATIENCE)
            assert len(ours.receive(2, 0.2)) == 1
    assert (before["sent"], before["received"]) == (1, 0)


def test_an_idle_model_naps(bench):
    def cpu_seconds():
        with open(f"/proc/{bench.nic.process.pid}/schedstat") as file:
            return int(file.read().split()[0]) / 1e9

    with bench.ours():
        before, began = cpu_seconds(), time.monotonic()
        time.sleep(0.5)
        assert cpu_seconds() - before < 0.25 * (time.monotonic() - began)
