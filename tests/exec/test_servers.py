"""Debian's servers, unmodified, on a configured port and on one of their own.

Each has a config that names only the test's two hosts.
"""

import os
import re
import signal
import socket
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.exec.running import sockets_of, started, until_paths
from tests.support.daemon import PORT, running
from tests.support.freezing import freeze
from tests.support.needs import need_tool
from tests.support.providers import FAST, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

HOST4, HOST6, PEER4 = HOST[socket.AF_INET], HOST[socket.AF_INET6], PEER[socket.AF_INET]
OWN = 9100


@pytest.fixture(scope="module")
def place():
    allowed = {"allow": ["nobody"], "daemon": {"bind_allow": ["nobody"]}}  # as whom BIND binds
    with rig_for(FAST[0]) as rig, running(rig, depth=1024, **allowed) as daemon:
        rig.peer.run("ping", "-c1", HOST4)
        yield rig, daemon


@pytest.fixture(params=[PORT, OWN], ids=["configured", "own"])
def site(place, request):
    """A port, the path that it is to have, and a folder that any user may write."""
    (rig, daemon), port = place, request.param
    with tempfile.TemporaryDirectory(prefix="tiled-test-") as folder:
        os.chmod(folder, 0o777)
        path = "channel" if port == PORT else "fast"
        yield SimpleNamespace(rig=rig, daemon=daemon, port=port, path=path, folder=Path(folder))
    until_paths(daemon, None)


def write(site, name, text):
    (site.folder / name).write_text(text)
    return site.folder / name


@contextmanager
def serving(site, *command, paths=None):
    """It and its children are killed at the end. The library must have had nothing to say."""
    log = site.folder / "output"
    with (
        open(log, "w") as output,
        started(site.daemon, *command, stderr=output, start_new_session=True) as server,
    ):
        try:
            if paths:
                until_paths(site.daemon, site.port, *paths)
            yield server
        finally:
            print(log.read_text())
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    assert "tiled exec:" not in log.read_text()


@contextmanager
def on_the_fast_path(site, count):
    before = site.daemon.books().rx_packets["fast"]
    yield
    assert site.daemon.books().rx_packets["fast"] - before >= count


def ask(site, payload=b"a"):
    with site.rig.peer.socket() as client:
        client.sendto(payload, (HOST4, site.port))
        answer, source = client.recvfrom(999)
    assert source == (HOST4, site.port)
    return answer


def check_dns(site):
    with on_the_fast_path(site, 2 * 8):
        for host in HOST4, HOST6:
            query = need_tool("dig"), "+short", "+notcp", "-p", str(site.port), f"@{host}"
            assert site.rig.peer.run(*query, *["a.test"] * 8).stdout == "192.0.2.9\n" * 8


def test_unbound(site):
    config = f"""server:
        interface: {HOST4}
        interface: {HOST6}
        port: {site.port}
        num-threads: 2
        access-control: {PEER4} allow
        access-control: {PEER[socket.AF_INET6]} allow
        directory: "{site.folder}"
        chroot: "{site.folder}"
        username: nobody
        pidfile: ""
        use-syslog: no
        module-config: "iterator"
        local-zone: "." static
        local-data: "a.test. A 192.0.2.9"
    """
    command = need_tool("unbound"), "-d", "-c", write(site, "unbound.conf", config)
    with serving(site, *command, paths=[site.path] * 4):
        check_dns(site)


def test_bind(site):
    write(site, "zone", "$TTL 9\n@ SOA a.test. a.test. 1 9 9 9 9\n@ NS a.test.\na A 192.0.2.9\n")
    config = f"""controls {{ }};
        options {{
            directory "{site.folder}"; pid-file none; session-keyfile none;
            listen-on port {site.port} {{ {HOST4}; }};
            listen-on-v6 port {site.port} {{ {HOST6}; }};
            recursion no; notify no; dnssec-validation no;
        }};
        zone "test" {{ type primary; file "zone"; }};
    """
    command = need_tool("named"), "-g", "-n2", "-u", "nobody", "-c", write(site, "conf", config)
    with serving(site, *command, paths=[site.path] * 4):
        wait_until(lambda: re.search(r"(?m) running$", (site.folder / "output").read_text()))
        check_dns(site)


def test_chronyd_under_its_seccomp_filter(site):
    """With -x it leaves the clock alone."""
    lines = f"port {site.port}", f"bindaddress {HOST4}", f"allow {PEER4}", "local stratum 7"
    lines += "cmdport 0", "bindcmdaddress /", f"pidfile {site.folder}/pid"
    config = write(site, "conf", "\n".join(lines) + "\n")
    command = need_tool("chronyd"), "-4", "-d", "-x", "-F", "1", "-u", "nobody", "-f", config
    with serving(site, *command) as server:
        wait_until(lambda: "Loaded seccomp filter" in (site.folder / "output").read_text(), 120)
        for number in range(1, 30):
            answer = ask(site, b"\x23" + bytes(46) + bytes([number]))
            assert (answer[1], answer[31]) == (7, number)  # its stratum, and our time
            assert abs(int.from_bytes(answer[32:36]) - 2208988800 - time.time()) < 60
        assert [each["path"] for each in sockets_of(site.daemon)] == [
            "channel" if site.port == PORT else "kernel"
        ]
        server.terminate()
        assert server.wait(60) == 0


def test_rsyslog_holds_a_burst_that_its_buffer_should(site):
    config = f"""global(workDirectory="{site.folder}")
        module(load="imudp")
        input(type="imudp" address="{HOST4}" port="{site.port}" rcvbufSize="4m" ruleset="r")
        template(name="t" type="string" string="%rawmsg%\\n")
        ruleset(name="r") {{ action(type="omfile" file="{site.folder}/messages" template="t") }}
        global(net.enableDNS="off")
        *.* stop
    """
    command = need_tool("rsyslogd"), "-n", "-iNONE", "-f", write(site, "conf", config)
    lines, messages = [f"<13>line {n}" for n in range(3000)], write(site, "messages", "")
    with serving(site, *command, paths=[site.path]) as server, site.rig.peer.socket() as client:
        freeze(server.pid)
        for number, line in enumerate(lines):
            client.sendto(line.encode(), (HOST4, site.port))
            if number % 250 == 0:
                site.daemon.settled_books()
        server.send_signal(signal.SIGCONT)
        wait_until(lambda: messages.read_text().count("\n") == len(lines))
    assert sorted(messages.read_text().splitlines()) == sorted(lines)


def test_nginx_across_a_binary_upgrade(site):
    config = f"""load_module /usr/lib/nginx/modules/ngx_stream_module.so;
        pid {site.folder}/pid; error_log stderr; worker_processes 2; events {{ }}
        stream {{ server {{ listen {HOST4}:{site.port} udp; return $pid; }} }}
    """
    command = need_tool("nginx"), "-e", "stderr", "-c", write(site, "conf", config)
    masters = []

    def next_master():
        with suppress(OSError, ValueError):
            pid = int((site.folder / "pid").read_text())
            children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
            masters.extend({pid} - {*masters})
            return pid == masters[-1] and len(children) == 2 and children

    with serving(site, *command, paths=[site.path]):
        try:
            old = wait_until(next_master)
            with on_the_fast_path(site, 10):
                assert {ask(site).decode() for _ in range(10)} <= {*old}
            os.kill(masters[0], signal.SIGUSR2)
            new = wait_until(lambda: (found := next_master()) and len(masters) == 2 and found)
            assert {ask(site).decode() for _ in range(10)} <= {*old, *new}
            os.kill(masters[0], signal.SIGQUIT)
            wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in old))
            assert {ask(site).decode() for _ in range(10)} <= {*new}
            # nginx clears the environment, and only a configured port makes the library stay.
            until_paths(site.daemon, site.port, "channel" if site.port == PORT else "kernel")
        finally:
            for pid in masters:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGTERM)


def test_socat_forks_for_each_client(site):
    listen = f"UDP4-LISTEN:{site.port},fork,reuseaddr"
    with serving(site, need_tool("socat"), listen, "EXEC:cat", paths=[site.path]):
        clients = [site.rig.peer.socket() for _ in range(3)]
        for count, client in enumerate(clients, 2):
            client.sendto(b"hello", (HOST4, site.port))
            assert client.recv(9) == b"hello"
            until_paths(site.daemon, site.port, *[site.path] * count)
        with on_the_fast_path(site, 3):
            for number, client in enumerate(clients):
                with client:
                    client.sendto(b"%d" % number, (HOST4, site.port))
                    assert client.recvfrom(9) == (b"%d" % number, (HOST4, site.port))


CLUSTER = """
const cluster = require('cluster'), socket = require('dgram').createSocket('udp4');
if (cluster.isPrimary) {
    cluster.fork(); cluster.fork();
} else {
    socket.on('message', (data, peer) =>
        socket.send(`${data} ${peer.address}`, peer.port, peer.address));
    socket.bind(+process.argv[2], () => console.log('ready'));
}
"""


def test_a_node_cluster(site):
    script = write(site, "cluster.js", CLUSTER)
    with serving(site, need_tool("node"), script, site.port) as server:
        assert server.line() == server.line() == "ready"
        until_paths(site.daemon, site.port, site.path)
        with on_the_fast_path(site, 50):
            for number in range(50):
                assert ask(site, b"%d" % number) == f"{number} {PEER4}".encode()
