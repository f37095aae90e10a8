"""The commands, and sockets on configured channels: what is served, refused and said."""

import json
import os
import shutil
import signal
import socket
import subprocess

import pytest

from tests.exec.running import programs_of, python, sockets_of, started, under, until_paths
from tests.support.daemon import PORT, prepared, running
from tests.support.needs import need_tool
from tests.support.netns import Namespace
from tests.support.providers import FAST, PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

HOST4, PEER4, GROUP = HOST[socket.AF_INET], PEER[socket.AF_INET], "239.1.1.1"
NOBODY = "os.setgroups([]); os.setgid(65534); os.setuid(65534)\n"
UDP = "s = socket(AF_INET, SOCK_DGRAM)\n"
ECHO = "print('ready')\nwhile True:\n    data, peer = s.recvfrom(99); s.sendto(data, peer)\n"


@pytest.fixture(scope="module")
def daemon():
    with Namespace() as host, running(host) as made:
        yield made


def errno_of(call):
    return f"try: {call}\nexcept OSError as error: print(errno.errorcode[error.errno])\n"


def test_with_no_daemon_the_program_has_the_kernel():
    source = UDP + "s.bind(('', 9100)); s.sendto(b'a', ('127.0.0.1', 9100)); print(s.recv(9))"
    with Namespace() as host, prepared(host) as absent:
        done = under(absent, *python(source))
    assert done.stdout == "b'a'\n"
    assert "no tiled daemon is running" in done.stderr and len(done.stderr.splitlines()) == 1


def test_with_no_compiler_it_says_what_to_install(daemon):
    done = under(daemon, "true", environment={"CC": "no-such-cc"}, check=False)
    assert done.returncode == 1
    assert "no compiler 'no-such-cc'" in done.stderr and "apt install gcc" in done.stderr


def test_the_program_gets_its_arguments_signals_and_status(daemon):
    script = 'printf "%s|" "$@"; grep SigIgn /proc/self/status; exit 7'
    done = under(daemon, "sh", "-c", script, "sh", "--help", "-v", "a b", "--", check=False)
    assert done.returncode == 7 and done.stdout.startswith("--help|-v|a b|--|")
    assert not int(done.stdout.split()[-1], 16) >> (signal.SIGPIPE - 1) & 1
    assert under(daemon, "no-such-program", check=False).returncode == 127
    assert under(daemon, "/etc/passwd", check=False).returncode == 126
    assert "give a program" in daemon.command("exec", check=False).stderr


@pytest.mark.parametrize(
    ("source", "flags", "said"),
    [
        ("", ["-static"], "is linked statically"),
        ('__attribute__((section(".go.buildinfo"))) char marker[] = "Go";', [], "is a Go program"),
    ],
    ids=["static", "Go"],
)
def test_it_warns_of_programs_that_it_cannot_reach(daemon, tmp_path, source, flags, said):
    command = need_tool("gcc"), "-xc", "-", *flags, "-o", tmp_path / "program"
    subprocess.run(command, input=f"{source} int main(void) {{}}", text=True, check=True)
    assert said in under(daemon, tmp_path / "program").stderr
    assert under(daemon, "true").stderr == ""


def test_verbose_says_which_path_and_why(daemon):
    source = UDP + "s.bind(('', 9000))\nt = socket(AF_INET6, SOCK_DGRAM); t.bind(('::1', 9100))\n"
    source += "socket().bind(('', 9300))"
    assert under(daemon, *python(source), options=["--verbose"]).stderr.splitlines() == [
        "tiled exec: socket 3 at 0.0.0.0:9000 is on the channel 'test'",
        "tiled exec: socket 4 at [::1]:9100 is with the kernel: no interface has a fast path",
    ]
    assert under(daemon, *python(source)).stderr == ""


def test_an_unprivileged_program_needs_only_the_configs_leave():
    source = NOBODY + UDP + "s.bind(('', int(sys.argv[1])))\n" + ECHO
    with rig_for("xdp") as rig, running(rig, allow=["nobody"]) as daemon:
        for port, path, binders in (
            (PORT, "channel", []),
            (9100, "kernel", []),
            (9100, "fast", ["nobody"]),
        ):
            daemon.config["daemon"]["bind_allow"] = binders
            daemon.write_config()
            daemon.command("reload")
            with started(daemon, *python(source), port) as program, rig.peer.socket() as client:
                program.line()
                until_paths(daemon, port, path)
                client.sendto(b"a", (HOST4, port))
                assert client.recvfrom(9) == (b"a", (HOST4, port))
                (found,) = sockets_of(daemon, port)
                assert found["reason"] == (
                    "user 65534 is not in bind_allow" * (path == "kernel") or None
                )
            until_paths(daemon, port)


def test_a_user_who_may_not_use_the_channel_is_told(daemon):
    done = under(daemon, *python(NOBODY + UDP + errno_of("s.bind(('', 9000))")))
    assert done.stdout == "EACCES\n" and "channel's 'allow'" in done.stderr


def test_configured_only_leaves_the_rest(daemon):
    source = UDP + "s.bind(('', 9100))\n" + ECHO
    with started(daemon, *python(source), options=["--configured-only"]) as program:
        program.line()
        assert not sockets_of(daemon, 9100)
        assert "--configured-only is set" in daemon.command("sockets").stdout


def test_sockets_lists_each_with_its_queue_and_names_stay_text(daemon, tmp_path):
    shutil.copy(os.path.realpath("/usr/bin/python3"), named := tmp_path / "feed[b]\x1bé")
    source = UDP + "s.bind(('127.0.0.2', 9000))\nt = socket(AF_INET6, SOCK_DGRAM)\n"
    source += "t.bind(('::1', 9100)); t.connect(('::1', 7)); print('bound'); input()\n" + ECHO
    with started(daemon, named, *python(source)[1:], options=["--spin-us", "2000"]) as program:
        program.line()
        with daemon.host.socket() as client:
            for host in "127.0.0.1", "127.0.0.3", "127.0.0.2":
                client.sendto(host.encode(), (host, PORT))
            wait_until(lambda: sockets_of(daemon, PORT)[0]["queued_packets"])
            rows = json.loads(daemon.command("sockets", str(program.pid), "--json").stdout)[
                "sockets"
            ]
            keys = "pids", "address", "port", "peer_port", "path", "channel", "queued_packets"
            assert [[row[key] for key in keys] for row in rows] == [
                [[program.pid], "127.0.0.2", PORT, None, "channel", "test", 1],
                [[program.pid], "::1", 9100, 7, "kernel", None, 0],
            ]
            text = daemon.command("sockets").stdout
            assert "feed[b]??? [::1]:9100 is with the kernel: no interface has a fast path" in text
            assert "Process 1 has no bound UDP socket" in daemon.command("sockets", "1").stdout
            assert "feed[b]???" in daemon.command("status").stdout
            program.tell()
            assert client.recv(99) == b"127.0.0.2"


def test_programs_share_a_configured_port_only_as_sockets_would():
    bind = UDP + "s.setsockopt(SOL_SOCKET, SO_REUSEPORT, int(sys.argv[1]))\n"
    bind += errno_of("s.bind(('', 9000))")
    with Namespace() as host, running(host, shards=2) as daemon:
        with started(daemon, *python(bind + ECHO), 1) as one:
            assert one.line() == "ready"
            done = under(daemon, *python(bind), "0")
            assert done.stdout == "EADDRINUSE\n" and f"(process {one.pid}) has port" in done.stderr
            assert under(daemon, *python(bind), "1").stdout == ""
            until_paths(daemon, PORT, "channel")
            for _ in range(20):  # of both shards
                with host.socket() as client:
                    client.sendto(b"a", ("127.0.0.1", PORT))
                    assert client.recv(9) == b"a"
        assert under(daemon, *python(bind), "0").stdout == ""


def test_a_quota_is_not_told_as_a_port_in_use():
    source = NOBODY + UDP + errno_of("s.bind(('', 9000))")
    limits = {"allow": ["nobody"], "daemon": {"user_memory": "64 KiB"}}
    with Namespace() as host, running(host, **limits) as daemon:
        done = under(daemon, *python(source))
    assert done.stdout == "ENOBUFS\n" and "user_memory" in done.stderr


BOUND, TO = "s.bind(('', 9000))\n", "('127.0.0.1', 9)"
REFUSALS = {
    "mark before bind": ("s.setsockopt(SOL_SOCKET, SO_MARK, 5)\n", BOUND, "ENOTSUP", "option 36"),
    "cork": (BOUND, "s.setsockopt(SOL_UDP, 1, 1)", "ENOPROTOOPT", "option 1 of level 17"),
    "more": (BOUND, f"s.sendto(b'a', MSG_MORE, {TO})", "ENOTSUP", "MSG_MORE"),
    "ttl": (
        BOUND + "s.setsockopt(SOL_IP, IP_TTL, 5)\n",
        f"s.sendto(b'a', {TO})",
        "ENOTSUP",
        "'ttl'",
    ),
    "sendfile": (BOUND, "os.sendfile(3, os.open('/etc/passwd', 0), 0, 9)", "EINVAL", "sendfile"),
    "max_datagram": (BOUND, f"s.sendto(bytes(60000), {TO})", "EMSGSIZE", "max_datagram"),
    "SIGIO": (BOUND, "import fcntl; fcntl.fcntl(s, fcntl.F_SETFL, os.O_ASYNC)", "ENOTSUP", "SIGIO"),
    "IPV6_MTU": (
        "s = socket(AF_INET6, SOCK_DGRAM); s.setsockopt(41, 24, 1280)\n" + BOUND,
        "s.sendto(bytes(1232), ('::1', 9)); s.sendto(bytes(1233), ('::1', 9))",
        "EMSGSIZE",
        "IPV6_MTU",
    ),
}


@pytest.mark.parametrize(("before", "call", "code", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_what_a_channel_cannot_do_is_refused_with_one_line(daemon, before, call, code, cause):
    done = under(daemon, *python(UDP + before + errno_of(call.strip())))
    (line,) = done.stderr.splitlines()
    assert done.stdout == f"{code}\n" and cause in line


def test_stdio_on_a_configured_port_fails_aloud(daemon):
    source = UDP + BOUND + f"s.connect({TO})\nimport ctypes, subprocess\n"
    source += "libc = ctypes.CDLL(None, use_errno=True)\n"
    source += "print(libc.fdopen(3, b'w'), errno.errorcode[ctypes.get_errno()])\n"
    source += "print(subprocess.run(['/bin/echo', 'a'], stdout=s).returncode)"
    done = under(daemon, *python(source))
    assert done.stdout == "0 ENOTSUP\n1\n" and "uses stdio" in done.stderr


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "kill"])
def test_programs_survive_a_restart(provider, how, tmp_path):
    """Two processes share each socket, and by then they are another user, in a chroot."""
    source = UDP + "s.bind(('', int(sys.argv[1]))); import encodings.idna\n"
    source += "os.chroot(sys.argv[2]); os.chdir('/')\n" + NOBODY
    source += "if not os.fork():\n    while sys.stdin.readline(): s.sendto(b'child', "
    source += f"('{PEER4}', 7000)); print('sent')\n    os._exit(0)\n" + ECHO
    with rig_for(provider) as rig, running(rig) as daemon, rig.peer.socket() as client:
        client.bind((PEER4, 7000))
        with (
            started(daemon, *python(source), PORT, tmp_path) as configured,
            started(daemon, *python(source), 9100, tmp_path) as own,
        ):
            assert configured.line() == own.line() == "ready"
            for _ in range(2):
                daemon.stop(how)
                configured.tell()
                assert configured.line() == "sent"
                wait_until(lambda: "xdp" not in rig.host.ip(f"link show {rig.interface}"))
                if provider != "mlx5" or how == signal.SIGTERM:  # a card's rules end a moment later
                    client.sendto(b"no daemon", (HOST4, 9100))
                    assert client.recvfrom(9) == (b"no daemon", (HOST4, 9100))
                daemon.start()
                assert client.recvfrom(9) == (b"child", (HOST4, PORT))
                if rig.path == "fast":
                    until_paths(daemon, 9100, "fast")
                for port in PORT, 9100:
                    client.sendto(b"a", (HOST4, port))
                    assert client.recvfrom(9) == (b"a", (HOST4, port))
                for program, port in (configured, PORT), (own, 9100):
                    program.tell()
                    assert program.line() == "sent"
                    assert client.recvfrom(9) == (b"child", (HOST4, port))
            assert programs_of(daemon) == {"test": ["python"]}


def test_a_program_outlasts_a_reload_that_gives_its_channel_new_rings():
    source = UDP + "s.bind(('', 9000))\nif not os.fork(): sys.stdin.read(); os._exit(0)\n" + ECHO
    with Namespace() as host, running(host, depth=64) as daemon, host.socket() as client:
        with started(daemon, *python(source)) as program:
            program.line()
            for depth in 128, 256:
                client.sendto(b"a", ("127.0.0.1", PORT))
                assert client.recv(9) == b"a"
                daemon.config["channel"][0]["depth"] = depth
                daemon.write_config()
                daemon.command("reload")
                wait_until(lambda: programs_of(daemon) == {"test": ["python"]})
            client.sendto(b"b", ("127.0.0.1", PORT))
            assert client.recv(9) == b"b"


def test_a_socket_whose_channel_is_removed_says_so_and_comes_back_with_it():
    source = UDP + BOUND + "print('bound')\n" + errno_of("s.recv(9)")
    source += errno_of(f"s.sendto(b'a', {TO})") + ECHO
    with Namespace() as host, running(host) as daemon, host.socket() as client:
        with started(daemon, *python(source), stderr=subprocess.STDOUT) as program:
            program.line()
            daemon.config["channel"][0] = {"name": "other", "ports": [9001]}
            daemon.write_config()
            daemon.command("reload")
            assert "has lost the channel 'test': no channel in the config" in program.line()
            assert [program.line() for _ in range(3)] == ["ENETDOWN", "ENETDOWN", "ready"]
            daemon.config["channel"][0]["ports"] = [PORT]
            daemon.write_config()
            daemon.command("reload")
            wait_until(lambda: programs_of(daemon) == {"other": ["python"]})
            until_paths(daemon, PORT, "channel")
            client.sendto(b"a", ("127.0.0.1", PORT))
            assert client.recv(9) == b"a"


MEMBER = f"""
request = inet_aton('{GROUP}') + inet_aton('{HOST4}')
s.setsockopt(SOL_IP, 8, 1); s.setsockopt(SOL_SOCKET, 35, 1)  # IP_PKTINFO, SO_TIMESTAMPNS
join = lambda: s.setsockopt(SOL_IP, IP_ADD_MEMBERSHIP, request)
bind = lambda: s.bind((sys.argv[2], int(sys.argv[1])))
(join(), bind()) if sys.argv[3] == 'first' else (bind(), join())
print('ready')
data, (stamp, info), _, _ = s.recvmsg(99, 99)
assert abs(struct.unpack('qq', stamp[2])[0] - time.time()) < 60
print(data.decode(), if_indextoname(info[2][0]), inet_ntoa(info[2][4:8]), inet_ntoa(info[2][8:]))
{errno_of("join()")}
s.setsockopt(SOL_IP, IP_DROP_MEMBERSHIP, request)
print('left'); sys.stdin.read()
"""


@pytest.mark.parametrize("provider", PROVIDERS)
def test_groups_arrive_with_their_ancillary_data(provider):
    cases = (9100, "", "first"), (9101, GROUP, "last"), (PORT, "", "last"), (PORT, GROUP, "first")
    with rig_for(provider) as rig, running(rig, groups=[GROUP]) as daemon:
        for port, address, when in cases:
            with started(daemon, *python(UDP + MEMBER), port, address, when) as program:
                assert program.line() == "ready"
                until_paths(daemon, port, "channel" if port == PORT else rig.path)
                before = daemon.books().rx_packets[rig.path]
                with rig.peer.socket() as sender:
                    sender.setsockopt(0, socket.IP_MULTICAST_IF, socket.inet_aton(PEER4))
                    sender.sendto(b"tick", (GROUP, port))
                assert program.line() == f"tick {rig.interface} {HOST4} {GROUP}"
                is_seen = port == PORT or rig.path == "fast"
                assert daemon.books().rx_packets[rig.path] == before + is_seen
                assert (program.line(), program.line()) == ("EADDRINUSE", "left")
                assert not sockets_of(daemon, port)[0]["groups"]
                program.finish()
            until_paths(daemon, port)
        done = under(
            daemon,
            *python(UDP + MEMBER.replace(GROUP, "239.2.2.2")),
            "9000",
            "",
            "last",
            check=False,
        )
        assert "add it to the 'groups' of the channel 'test'" in done.stderr


@pytest.mark.parametrize("provider", ["socket", *FAST[:1]])
def test_the_wire_sees_the_sockets_ttl_and_interface(provider):
    source = f"""
s.setsockopt(SOL_IP, IP_MULTICAST_TTL, 7)
s.setsockopt(SOL_IP, IP_MULTICAST_IF, bytes(8) + struct.pack('i', if_nametoindex(sys.argv[1])))
s.sendto(b'group', ('{GROUP}', 7000)); s.sendto(b'usual', ('{PEER4}', 7000)); input()
s.setsockopt(SOL_IP, IP_TTL, 9); s.sendto(b'group', ('{GROUP}', 7000)); input()
s.connect(('{PEER4}', 7000)); s.send(b'set')
s.setsockopt(SOL_IP, 10, 2); print(s.getsockopt(SOL_IP, 14))  # IP_PMTUDISC_DO, IP_MTU
{errno_of("s.send(bytes(1473))")}"""
    with rig_for(provider) as rig, running(rig) as daemon, rig.peer.socket() as listener:
        listener.bind(("", 7000))
        request = socket.inet_aton(GROUP) + socket.inet_aton(PEER4)
        listener.setsockopt(socket.SOL_IP, socket.IP_ADD_MEMBERSHIP, request)
        listener.setsockopt(socket.SOL_IP, 12, 1)  # IP_RECVTTL

        def heard():
            data, (ttl,), _, _ = listener.recvmsg(99, 99)
            return data, ttl[2][0]

        with started(daemon, *python(UDP + source), rig.interface) as program:
            assert {heard(), heard()} == {(b"group", 7), (b"usual", 64)}
            program.tell()
            assert heard() == (b"group", 7)
            program.tell()
            assert heard() == (b"set", 9)
            assert program.finish().split() == ["1500", "EMSGSIZE"]


def test_a_full_send_ring_blocks_or_gives_eagain_and_an_edge():
    source = (
        UDP
        + """
import select
s.bind(('', 9000)); s.setblocking(False); poller = select.epoll()
poller.register(s, select.EPOLLOUT | select.EPOLLET); poller.poll(0); sent = 0
try:
    while True: sent += s.sendto(bytes(1000), ('127.0.0.1', 7000)) // 1000
except BlockingIOError:
    assert poller.poll(5)
s.setblocking(True)
print(sent + sum(s.sendto(bytes(1000), ('127.0.0.1', 7000)) // 1000 for _ in range(500)))
"""
    )
    with Namespace() as host, running(host, send_rate=5000) as daemon, host.socket() as listener:
        listener.bind(("127.0.0.1", 7000))
        count = int(under(daemon, *python(source)).stdout)
        assert count > 900 and all(len(listener.recv(2000)) == 1000 for _ in range(count))
