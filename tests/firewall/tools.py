"""The rules of common tools, on a host of the test's own.

Debian's ufw and firewalld really run. They are unpacked and never installed, since that would
start them on this machine. The chains of Docker and kube-proxy are written out here.
"""

import platform
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.needs import need, need_tool
from tests.support.waiting import wait_until
from tests.vm.debian import HOME, fetch_packages

PACKAGES = ("ufw", "firewalld", "python3-firewall")
MOUNTS = """
    for top in etc usr; do
        mkdir "$1/$top.work" "$1/$top.new"
        layers="lowerdir=$1/root/$top:/$top,upperdir=$1/$top.new,workdir=$1/$top.work"
        mount -t overlay -o "$layers" overlay /$top
    done
    mount -t tmpfs tmpfs /run
    mkdir /run/dbus
    echo ready
    read line
"""
BUS = """<busconfig>
    <type>system</type>
    <listen>unix:path=/run/dbus/system_bus_socket</listen>
    <policy context="default">
        <allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
    </policy>
</busconfig>"""


@contextmanager
def _ended(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def _installed(host):
    """Yields the start of a command that sees the tools' files, and an empty /run."""
    system = platform.freedesktop_os_release()
    need(system["ID"] == "debian", "Debian, for its ufw and firewalld")
    unpacked = fetch_packages(HOME / "firewalls", system["VERSION_CODENAME"], PACKAGES)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        root = Path(shutil.copytree(unpacked, Path(folder, "root"), symlinks=True))
        if (root / "lib/ufw").exists():
            shutil.move(root / "lib/ufw", root / "usr/lib/ufw")
        for default in (
            *root.glob("usr/share/ufw/iptables/*.rules"),
            root / "usr/share/ufw/ufw.conf",
        ):
            shutil.copy(default, root / "etc/ufw")  # as the package's own script does
        (root / "etc/bus.conf").write_text(BUS)
        command = "unshare", "--mount", "--propagation=private", "sh", "-ec", MOUNTS, "sh", folder
        with _ended(host.popen(*command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)) as holder:
            assert holder.stdout.readline() == b"ready\n"
            yield (
                "nsenter",
                f"--mount=/proc/{holder.pid}/ns/mnt",
                "env",
                "-i",
                "PATH=/usr/sbin:/usr/bin",
            )


@contextmanager
def ufw(host):
    """Yields a function that runs a command line."""
    with _installed(host) as inside:
        host.run(*inside, "ufw", "--force", "enable")
        yield lambda line: host.run(*inside, "sh", "-ec", line)


@contextmanager
def firewalld(host):
    need_tool("dbus-daemon")
    with _installed(host) as inside, ExitStack() as stack:
        bus = "dbus-daemon", "--config-file=/etc/bus.conf", "--print-address"
        stack.enter_context(
            _ended(host.popen(*inside, *bus, stdout=subprocess.PIPE))
        ).stdout.readline()
        options = "--nofork", "--nopid", "--log-target=console"
        stack.enter_context(_ended(host.popen(*inside, "firewalld", *options)))
        wait_until(
            lambda: not host.run(*inside, "firewall-cmd", "--state", check=False).returncode, 120
        )
        yield lambda line: host.run(*inside, "sh", "-ec", line)


DOCKER = """
*raw
-A PREROUTING -d 172.17.0.2/32 ! -i docker0 -j DROP
COMMIT
*filter
:FORWARD DROP [0:0]
:DOCKER - [0:0]
:DOCKER-ISOLATION-STAGE-1 - [0:0]
:DOCKER-ISOLATION-STAGE-2 - [0:0]
:DOCKER-USER - [0:0]
-A FORWARD -j DOCKER-USER
-A FORWARD -j DOCKER-ISOLATION-STAGE-1
-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -o docker0 -j DOCKER
-A FORWARD -i docker0 -j ACCEPT
-A DOCKER -d 172.17.0.2/32 ! -i docker0 -o docker0 -p udp --dport 53 -j ACCEPT
-A DOCKER-ISOLATION-STAGE-1 -i docker0 ! -o docker0 -j DOCKER-ISOLATION-STAGE-2
-A DOCKER-ISOLATION-STAGE-2 -o docker0 -j DROP
-A DOCKER-USER -j RETURN
COMMIT
*nat
:DOCKER - [0:0]
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A OUTPUT ! -d 127.0.0.0/8 -m addrtype --dst-type LOCAL -j DOCKER
-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
-A POSTROUTING -s 172.17.0.2/32 -d 172.17.0.2/32 -p udp --dport 53 -j MASQUERADE
-A DOCKER -i docker0 -j RETURN
-A DOCKER ! -i docker0 -p tcp --dport 8080 -j DNAT --to-destination 172.17.0.2:80
-A DOCKER ! -i docker0 -p udp --dport 5353 -j DNAT --to-destination 172.17.0.2:53
COMMIT
"""


def kube_proxy(services=3):
    """In its iptables mode. Each service has two pods, a node port, and five or six rules."""
    chains, rules = [], []
    for number in range(services):
        protocol, name = "tcp" if number % 10 else "udp", f"KUBE-SVC-{number}"
        address, port = f"10.96.{number >> 8}.{number & 255}", 53 + number % 200
        own = f"-p {protocol} -m comment --comment default/s{number}"
        chains += f":{name} - [0:0]", *(f":KUBE-SEP-{number}-{pod} - [0:0]" for pod in (1, 2))
        rules += (
            f"-A KUBE-SERVICES -d {address}/32 {own} --dport {port} -j {name}",
            f"-A KUBE-NODEPORTS {own} --dport {30000 + number} -j {name}",
            f"-A {name} ! -s 10.244.0.0/16 -d {address}/32 {own} --dport {port} -j KUBE-MARK-MASQ",
            f"-A {name} -m statistic --mode random --probability 0.5 -j KUBE-SEP-{number}-1",
            f"-A {name} -j KUBE-SEP-{number}-2",
        )
        for pod in 1, 2:
            endpoint = f"10.{243 + pod}.{number >> 8}.{number & 255}"
            rules += (
                f"-A KUBE-SEP-{number}-{pod} -s {endpoint}/32 -j KUBE-MARK-MASQ",
                f"-A KUBE-SEP-{number}-{pod} {own} -j DNAT --to-destination {endpoint}:{port}",
            )
    return KUBE_PROXY.format(chains="\n".join(chains), rules="\n".join(rules))


KUBE_PROXY = """
*filter
:KUBE-EXTERNAL-SERVICES - [0:0]
:KUBE-FIREWALL - [0:0]
:KUBE-FORWARD - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-PROXY-FIREWALL - [0:0]
:KUBE-SERVICES - [0:0]
-A INPUT -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A INPUT -j KUBE-NODEPORTS
-A INPUT -m conntrack --ctstate NEW -j KUBE-EXTERNAL-SERVICES
-A INPUT -j KUBE-FIREWALL
-A FORWARD -j KUBE-FORWARD
-A OUTPUT -m conntrack --ctstate NEW -j KUBE-PROXY-FIREWALL
-A OUTPUT -m conntrack --ctstate NEW -j KUBE-SERVICES
-A OUTPUT -j KUBE-FIREWALL
-A KUBE-EXTERNAL-SERVICES -p udp -m addrtype --dst-type LOCAL --dport 32700 -j REJECT
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 \
-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A KUBE-FIREWALL -m mark --mark 0x8000/0x8000 -j DROP
-A KUBE-FORWARD -m conntrack --ctstate INVALID -j DROP
-A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
-A KUBE-SERVICES -d 10.97.0.1/32 -p udp -m comment --comment "no endpoints" --dport 8125 -j REJECT
COMMIT
*nat
:KUBE-MARK-MASQ - [0:0]
:KUBE-NODEPORTS - [0:0]
:KUBE-POSTROUTING - [0:0]
:KUBE-SERVICES - [0:0]
{chains}
-A PREROUTING -j KUBE-SERVICES
-A OUTPUT -j KUBE-SERVICES
-A POSTROUTING -j KUBE-POSTROUTING
-A KUBE-MARK-MASQ -j MARK --or-mark 0x4000
-A KUBE-POSTROUTING -m mark ! --mark 0x4000/0x4000 -j RETURN
-A KUBE-POSTROUTING -j MARK --xor-mark 0x4000
-A KUBE-POSTROUTING -j MASQUERADE --random-fully
{rules}
-A KUBE-SERVICES -m addrtype --dst-type LOCAL -j KUBE-NODEPORTS
COMMIT
"""


@contextmanager
def _restored(host, text, kind):
    """Neither tool shuts a port, so its administrator has."""
    host.ip("link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0")
    host.run(need_tool(f"iptables-{kind}-restore"), input=text)
    for program in "iptables", "ip6tables":
        for rule in "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT", "-p udp -j DROP":
            host.run(need_tool(f"{program}-{kind}"), "-A", "INPUT", *rule.split())
    yield lambda line: host.run("sh", "-ec", f"PATH=$PATH:/usr/sbin; {line}")


def _opening(kind):
    rule = "-I INPUT -p udp --dport {port} -j ACCEPT"
    return f"iptables-{kind} {rule} && ip6tables-{kind} {rule}"


# How to start each, and the command that opens a port.
TOOLS = {
    "ufw": (ufw, "ufw allow {port}/udp"),
    "firewalld": (firewalld, "firewall-cmd --add-port={port}/udp"),
    "Docker": (lambda host: _restored(host, DOCKER, "nft"), _opening("nft")),
    "kube-proxy": (lambda host: _restored(host, kube_proxy(), "nft"), _opening("nft")),
    "kube-proxy, legacy": (
        lambda host: _restored(host, kube_proxy(), "legacy"),
        _opening("legacy"),
    ),
}
