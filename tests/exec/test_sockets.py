"""Sharing ports, handing sockets back, and counting what they lose."""

import re
import socket
import subprocess
from contextlib import ExitStack

import pytest

from tests.exec.running import lost_by, python, sockets_of, started, under, until_paths
from tests.support.daemon import PORT, running
from tests.support.needs import need_tool
from tests.support.providers import FAST, PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

HOST4, PEER4, SECOND_PEER = HOST[socket.AF_INET], PEER[socket.AF_INET], "192.0.2.12"
OWN, GROUP, GROUP_PORT = 9100, "239.1.1.1", 9002
CHANNELS = [
    {"name": "test", "ports": [PORT], "depth": 1024},
    {"name": "feed", "ports": [GROUP_PORT], "groups": [GROUP], "depth": 1024},
]
BOUND = "s = socket(AF_INET, SOCK_DGRAM); s.bind(('', int(sys.argv[1])))\n"
AWAITED = BOUND + "import select; select.select([s], [], [], 0); print('ready'); input()\n"
NAMED_ECHO = """
s = socket(AF_INET, SOCK_DGRAM); s.setsockopt(SOL_SOCKET, SO_REUSEPORT, 1)
s.bind(('', int(sys.argv[1]))); print('ready')
while True: s.sendto(sys.argv[2].encode(), s.recvfrom(9)[1])
"""


def serving(provider):
    with rig_for(provider) as rig, running(rig, CHANNELS, metrics=True) as daemon:
        rig.peer.ip(f"address add {SECOND_PEER}/24 dev {rig.wire}")
        rig.peer.run("ping", "-c1", HOST4)
        yield rig, daemon


@pytest.fixture(scope="module", params=PROVIDERS)
def any_place(request):
    yield from serving(request.param)


@pytest.fixture(scope="module")
def fast_place():
    yield from serving(FAST[0])


@pytest.fixture
def place(any_place):
    until_paths(any_place[1], None)
    return any_place


@pytest.fixture
def fast(fast_place):
    until_paths(fast_place[1], None)
    return fast_place


def path_of(rig, port):
    return "channel" if port in (PORT, GROUP_PORT) else rig.path


def send(rig, port, *payloads, to=HOST4, source=PEER4):
    with rig.peer.socket() as sender:
        sender.bind((source, 0))
        sender.setsockopt(socket.SOL_IP, socket.IP_MULTICAST_IF, socket.inet_aton(PEER4))
        for payload in payloads:
            sender.sendto(payload, (to, port))


def answers(rig, port, flows=40):
    """Who answers each flow, which must be the same both times."""
    found = []
    for number in range(flows):
        with rig.peer.socket() as client:
            client.bind((PEER4, 5000 + number))
            both = {client.sendto(b"a", (HOST4, port)) and client.recv(9) for _ in range(2)}
        assert len(both) == 1
        found += both
    return set(found)


@pytest.mark.parametrize("port", [PORT, OWN])
def test_workers_with_reuseport_each_get_flows(place, port):
    rig, daemon = place
    with ExitStack() as stack:
        workers = [
            stack.enter_context(started(daemon, *python(NAMED_ECHO), port, n)) for n in "abc"
        ]
        assert [each.line() for each in workers] == ["ready"] * 3
        until_paths(daemon, port, *[path_of(rig, port)] * 3)
        before = daemon.books().rx_packets["fast"]
        assert answers(rig, port) == {b"a", b"b", b"c"}
        assert daemon.books().rx_packets["fast"] - before == 80 * (rig.path == "fast")
        workers[0].kill()
        until_paths(daemon, port, *[path_of(rig, port)] * 2)
        assert answers(rig, port) == {b"b", b"c"}


def test_a_worker_without_the_library_is_not_starved(fast):
    rig, daemon = fast
    with started(daemon, *python(NAMED_ECHO), OWN, "a") as ours:
        ours.line()
        until_paths(daemon, OWN, "fast")
        with started(daemon, "env", "-u", "LD_PRELOAD", *python(NAMED_ECHO), OWN, "b") as plain:
            plain.line()
            until_paths(daemon, OWN, "kernel")
            assert "shares its port" in sockets_of(daemon)[0]["reason"]
            assert answers(rig, OWN) == {b"a", b"b"}
        until_paths(daemon, OWN, "fast")


def test_a_socket_of_another_namespace_gets_nothing_of_this_one(fast):
    rig, daemon = fast
    with started(daemon, "nsenter", f"--net={rig.peer.path}", *python(AWAITED), OWN) as program:
        program.line()
        assert daemon.status()["interfaces"][0]["rules"] and not sockets_of(daemon)


LISTENER = f"""
s = socket(AF_INET, SOCK_DGRAM); s.setsockopt(SOL_SOCKET, SO_REUSEADDR, 1)
s.bind(('{GROUP}', int(sys.argv[1])))
group = inet_aton('{GROUP}') + inet_aton('{HOST4}'); source = group + inet_aton('{SECOND_PEER}')
while True:
    exec(input()); import select; select.select([s], [], [], 0); print('set')
    input(); s.setblocking(False); heard = []
    while select.select([s], [], [], 0)[0]: heard.append(s.recv(9).decode())
    print(heard)
"""
JOIN = "s.setsockopt(SOL_IP, IP_ADD_MEMBERSHIP, group)"
STEPS = [
    (JOIN, ["first", "second"]),
    ("s.setsockopt(SOL_IP, 38, source)  # IP_BLOCK_SOURCE", ["first"]),
    ("s.setsockopt(SOL_IP, 49, 0); s.setsockopt(SOL_IP, IP_DROP_MEMBERSHIP, group)", []),
    ("s.setsockopt(SOL_IP, 39, source)  # IP_ADD_SOURCE_MEMBERSHIP", ["second"]),
]


@pytest.mark.parametrize("port", [GROUP_PORT, OWN])
def test_each_receiver_of_a_group_has_its_own_filter(place, port):
    rig, daemon = place
    witness = LISTENER[: LISTENER.index("while")] + JOIN
    witness += "\nprint('set')\nwhile True: print(s.recv(9).decode())"
    with (
        started(daemon, *python(witness), port) as everything,
        started(daemon, *python(LISTENER), port) as choosy,
    ):
        everything.line()
        for step, expected in STEPS:
            choosy.tell(step)
            choosy.line()
            if expected or port == GROUP_PORT:
                until_paths(daemon, port, *[path_of(rig, port)] * 2)
            before = daemon.books().rx_packets["fast"]
            for word, source in ("first", PEER4), ("second", SECOND_PEER):
                send(rig, port, word.encode(), to=GROUP, source=source)
                assert everything.line() == word
            assert daemon.settled_books().rx_packets["fast"] - before == 2 * (rig.path == "fast")
            choosy.tell()
            assert choosy.line() == str(expected)


@pytest.mark.parametrize("port", [PORT, OWN])
def test_the_receive_buffer_sets_the_depth_even_after_bind(fast, port):
    rig, daemon = fast
    source = AWAITED + "s.setsockopt(SOL_SOCKET, 33, 1 << 20); print('set'); input()\n"
    source += "print(all(int(s.recv(9)) == number for number in range(3000)))"
    with started(daemon, *python(source), port) as program:
        program.line()
        for first, end in (0, 500), (500, 3000):
            for start in range(first, end, 250):
                send(rig, port, *(b"%d" % number for number in range(start, start + 250)))
                daemon.settled_books()
            program.tell()
            assert program.line() == ("True" if first else "set")
        program.finish()
    until_paths(daemon, port)
    assert not lost_by(daemon)["ring_full"]


def test_max_datagram_bounds_a_ring(fast):
    rig, daemon = fast
    command = python(AWAITED + "print(len(s.recv(9999)))")
    with started(daemon, *command, OWN, options=["--max-datagram", "200"]) as program:
        program.line()
        send(rig, OWN, bytes(1400), bytes(200))
        program.tell()
        assert program.finish() == "200"
    assert daemon.settled_books().rx_dropped["too_large"] == 1


def test_the_ring_and_the_kernel_are_read_in_the_order_of_arrival(fast):
    """Fragments come by the kernel."""
    rig, daemon = fast
    sizes = [10, 3000, 11, 12, 3001, 3002, 13]
    source = AWAITED + f"print([len(s.recv(9999)) for _ in range({len(sizes)})])"
    with started(daemon, *python(source), OWN) as program:
        program.line()
        for size in sizes:
            before = sockets_of(daemon)
            send(rig, OWN, bytes(size))
            wait_until(lambda before=before: sockets_of(daemon) != before)
        assert sockets_of(daemon)[0]["kernel_queued_bytes"]
        program.tell()
        assert program.line() == str(sizes)


@pytest.mark.parametrize("port", [PORT, OWN])
def test_every_loss_is_counted_under_the_programs_name(place, port):
    rig, daemon = place
    before = lost_by(daemon).total()
    with started(daemon, *python(AWAITED + "for _ in range(50): s.recv(9)"), port) as program:
        program.line()
        for _ in range(10):
            send(rig, port, *[b"a"] * 200)
            daemon.settled_books()
        assert lost_by(daemon).total() > before
        program.tell()
        program.finish()
    until_paths(daemon, port)
    lost = lost_by(daemon).total()
    if path_of(rig, port) != "kernel":  # else what it left unread was the kernel's to drop
        assert 1000 < lost - before <= 2000 - 50
    if port == PORT:
        assert lost - before == 2000 - 50
    text = daemon.scrape()[1]
    series = re.findall(r'(?m)^tiled_program_lost_packets_total{program="python",.*} (.*)', text)
    assert sum(map(float, series)) == lost and f"{OWN}" not in re.sub(r"(?m) \S+$", "", text)
    assert re.search(r"_full +python +program", daemon.command("top", "--once").stdout)


READER = "import socket, sys; print(socket.socket(fileno=int(sys.argv[1])).recv(9), flush=True)"
WORDS = f"[sys.executable, '-c', {READER!r}, '3']"
WAYS_OUT = {
    "exec": (
        f"s.set_inheritable(True); os.execve(sys.executable, {WORDS}, {{}})",
        "a process got it",
    ),
    "subprocess": (
        f"import subprocess; subprocess.run({WORDS}, pass_fds=[3], env={{}})",
        "a process got it",
    ),
    "posix_spawn": (
        f"os.posix_spawn(sys.executable, ['python', '-c', {READER!r}, '9'], {{}}, "
        "file_actions=[(os.POSIX_SPAWN_DUP2, 3, 9)]); os.wait()",
        "a process got it",
    ),
    "passed": (
        "import subprocess; here, there = socketpair(); send_fds(here, [b'a'], [3])\n"
        "child = 'from socket import *; fd = recv_fds(socket(fileno=0), 1, 1)[1][0]; '\n"
        "child += 'print(socket(fileno=fd).recv(9))'\n"
        "subprocess.run([sys.executable, '-c', child], stdin=there, env={})",
        "a process got it",
    ),
    "stdio": (
        "import ctypes; libc = ctypes.CDLL(None); libc.fdopen.restype = ctypes.c_void_p\n"
        "print(bytes([libc.fgetc(ctypes.c_void_p(libc.fdopen(3, b'r')))]))",
        "stdio",
    ),
    "option": ("s.setsockopt(SOL_IP, IP_RECVOPTS, 1); print(s.recv(9))", "option 6 of level 0"),
}


@pytest.mark.parametrize(("way", "reason"), WAYS_OUT.values(), ids=WAYS_OUT)
def test_a_socket_that_leaves_the_library_is_handed_back(fast, way, reason):
    """What waits in its ring is delivered, or else counted."""
    rig, daemon = fast
    before = lost_by(daemon)["unread"]
    with started(daemon, *python(AWAITED + way), OWN) as program:
        program.line()
        until_paths(daemon, OWN, "fast")
        send(rig, OWN, b"a")
        wait_until(lambda: sockets_of(daemon)[0]["queued_packets"])
        program.tell()
        if not (is_delivered := "option" in reason):
            wait_until(lambda: reason in (sockets_of(daemon)[0]["reason"] or ""))
            until_paths(daemon, OWN, "kernel")
            send(rig, OWN, b"b")
        assert program.finish() == ("b'a'" if is_delivered else "b'b'")
    until_paths(daemon, OWN)
    assert lost_by(daemon)["unread"] - before == (not is_delivered)


@pytest.mark.parametrize("port", [PORT, OWN])
def test_a_child_that_has_the_library_goes_on_where_its_parent_stopped(fast, port):
    """A configured port needs the library, so there the child gets it even with no environment."""
    rig, daemon = fast
    child = (
        "from socket import *; s = socket(fileno=3)\nfor _ in 'ab': print(s.recv(9), flush=True)"
    )
    source = AWAITED + "s.set_inheritable(True)\n"
    environment = "{}" if port == PORT else "os.environ"
    source += f"os.execve(sys.executable, ['python', '-c', {child!r}], {environment})"
    with started(daemon, *python(source), port) as program:
        program.line()
        send(rig, port, b"a")
        wait_until(lambda: sockets_of(daemon)[0]["queued_packets"])
        program.tell()
        assert program.line() == "b'a'"
        until_paths(daemon, port, path_of(rig, port))
        send(rig, port, b"b")
        assert program.finish() == "b'b'"


def test_a_ring_that_nothing_reads_gives_way_to_the_kernel(fast):
    rig, daemon = fast
    source = AWAITED + "import ctypes, platform; got = ctypes.create_string_buffer(9)\n"
    source += "number = {'x86_64': 0, 'aarch64': 63}[platform.machine()]  # read\n"
    source += "ctypes.CDLL(None).syscall(number, 3, got, 9); print(got.value)"
    with started(daemon, *python(source), OWN) as program:
        program.line()
        program.tell()
        send(rig, OWN, b"a")
        until_paths(daemon, OWN, "kernel")
        send(rig, OWN, b"b")
        assert program.finish() == "b'b'"


def test_the_firewall_is_named_when_it_keeps_a_socket_with_the_kernel():
    rules = "add table inet f; add chain inet f i { type filter hook input priority 0; };"
    rules += f"add rule inet f i udp dport {OWN} limit rate over 100/second drop"
    with rig_for(FAST[0]) as rig, running(rig) as daemon:
        rig.host.run(need_tool("nft"), rules)
        daemon.command("firewall")
        with started(daemon, *python(AWAITED + "print(s.recv(9))"), OWN) as program:
            program.line()
            (found,) = sockets_of(daemon)
            assert found["path"] == "kernel" and found["reason"].startswith("the firewall: ")
            send(rig, OWN, b"a")
            program.tell()
            assert program.finish() == "b'a'"


FIREWALLS = {
    "only replies may leave": (
        "add table inet f; add chain inet f o { type filter hook output priority 0; policy drop; };"
        "add rule inet f o ct state established,related accept",
        "data, peer = s.recvfrom(9); s.sendto(data, peer); print(peer[0])",
        PEER4,
    ),
    "NAT replaces the destination": (
        "add table ip n; add chain ip n o { type nat hook output priority -100; };"
        f"add rule ip n o ip daddr 192.0.2.77 udp dport 7000 dnat to {PEER4}",
        "s.sendto(b'a', ('192.0.2.77', 7000)); print(s.recvfrom(9)[1][0])",
        "192.0.2.77",
    ),
}


@pytest.mark.parametrize(("rules", "source", "seen"), FIREWALLS.values(), ids=FIREWALLS)
def test_conntrack_sees_both_directions_where_it_must(rules, source, seen):
    with rig_for(FAST[0]) as rig, running(rig) as daemon, rig.peer.socket() as peer:
        peer.bind((PEER4, 7000))
        rig.host.run(need_tool("nft"), rules)
        daemon.command("firewall")
        with started(daemon, *python(AWAITED + source), OWN) as program:
            program.line()
            program.tell()
            if seen == PEER4:
                peer.sendto(b"a", (HOST4, OWN))
            peer.sendto(*peer.recvfrom(9))
            assert program.finish() == seen


def test_a_handler_comes_before_the_sockets(tmp_path):
    (tmp_path / "odd.py").write_text(
        "import numpy as np, tiled\n@tiled.handler\ndef odd(packet):\n"
        "    return tiled.PASS if packet.read_be(np.uint8, 0) & 1 else tiled.DROP\n"
    )
    source = AWAITED + "print(s.recv(9), s.recv(9))"
    with rig_for(FAST[0]) as rig, running(rig, handler=f"{tmp_path}/odd.py:odd") as daemon:
        with started(daemon, *python(source), PORT) as program:
            program.line()
            send(rig, PORT, b"0", b"1", b"2", b"3")
            program.tell()
            assert program.finish() == "b'1' b'3'"


FILTERED = r"""
#include <arpa/inet.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#define FORBID(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ, call, 0, 1), BPF_STMT(BPF_RET, SECCOMP_RET_KILL_PROCESS)
int main(int count, char **words) {
    struct sock_filter code[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0), FORBID(SYS_setsockopt),
        FORBID(SYS_socket), FORBID(SYS_epoll_ctl), FORBID(FORBIDDEN),
        BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW)};
    struct sockaddr_in name = {AF_INET, htons(atoi(words[1]))};
    socklen_t length = sizeof name;
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    char byte;
    if (bind(fd, (void *)&name, length) || poll(&(struct pollfd){fd, POLLIN}, 1, 0)) return 1;
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    if (prctl(PR_SET_SECCOMP, 2, &(struct sock_fprog){sizeof code / sizeof *code, code})) return 2;
    puts("ready"), fflush(stdout);
    if (recvfrom(fd, &byte, 1, 0, (void *)&name, &length) < 0) return perror("recvfrom"), 0;
    return sendto(fd, &byte, 1, 0, (void *)&name, length) != 1;
}
"""


@pytest.mark.parametrize(
    ("port", "forbidden"), [(OWN, "ppoll"), (PORT, "connect"), (PORT, "ppoll")], ids=str
)
def test_a_seccomp_filter_never_meets_a_call_of_the_librarys(fast, tmp_path, port, forbidden):
    rig, daemon = fast
    command = need_tool("gcc"), "-xc", "-", f"-DFORBIDDEN=SYS_{forbidden}", "-o", tmp_path / "a"
    subprocess.run(command, input=FILTERED, text=True, check=True)
    if (port, forbidden) == (PORT, "ppoll"):
        said = under(daemon, tmp_path / "a", str(port)).stderr
        assert "port 9000 stops working" in said and "recvfrom: Network is down" in said
        return
    with started(daemon, tmp_path / "a", port) as program, rig.peer.socket() as client:
        program.line()
        assert port == PORT or "seccomp" in sockets_of(daemon)[0]["reason"]
        client.sendto(b"a", (HOST4, port))
        assert client.recv(9) == b"a"
        program.finish()
