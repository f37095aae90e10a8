"""The tutorial as it is typed, in a fresh Debian: scripts/test-install tutorial

It installs the last commit. All runs in a chroot until the service is installed, and then that root
boots as a guest. So the code is compiled for the guest's CPU, as docs/install.md says for an image.
"""

import re
import shlex
import shutil
import subprocess
import time

import pytest

from tests.deploy import CHECKOUT, HOME
from tests.deploy.image import CERTIFICATES, pip_settings
from tests.docs import blocks
from tests.vm import machine
from tests.vm.debian import call
from tests.vm.roots import inside, make_root

pytestmark = pytest.mark.timeout(3600)

PACKAGES = "python3-venv,git,ca-certificates,sudo,systemd,kmod,iproute2"
_, WHEEL, START, RECEIVE, CONSUME, INSTALL, LOOK, SEND = blocks("tutorial", "sh")
SERVICE_FROM_A_WHEEL = next(each for each in blocks("install", "sh") if "/opt/tiled" in each)
FIRST_CONFIG, SECOND_CONFIG = blocks("tutorial", "toml")
(PROGRAM,) = blocks("tutorial", "python")
A_WHEEL, URL, ACTIVATE = "tiled_net-*.whl", "git+file:///srv/tiled.git", ". .venv/bin/activate\n"
FOLDER, CPU = "/home/reader/tiled", f"TILED_CPU={machine.LLVM_CPU}"
TWO_TERMINALS = f"""
set -m
({START}) 2>daemon.log &
until grep -q ready daemon.log; do kill -0 $!; sleep 0.1; done
{RECEIVE}{CONSUME}
kill -INT %1
wait %1
"""
FILES = {
    "etc/pip.conf": pip_settings("/etc/mirror.crt"),
    "etc/gitconfig": "[safe]\ndirectory = /srv/tiled.git\n",
    "etc/sudoers.d/reader": "Defaults env_keep += TILED_CPU\nreader ALL=(ALL) NOPASSWD: ALL\n",
    "etc/systemd/system/tiled.service.d/emulated.conf": (
        f"[Service]\nEnvironment={CPU}\nTimeoutStartSec=10min\n"
    ),
    "etc/profile.d/reader.sh": (
        f"export {CPU} SSL_CERT_FILE=/etc/mirror.crt SUDO_EDITOR='cp /srv/edited.toml'\n"
    ),
    "srv/edited.toml": SECOND_CONFIG,
}


def as_reader(text):
    return "runuser", "--login", "reader", "--command", f"set -e; cd {FOLDER}\n{text}"


def run_in(root, *command, apart=()):
    """Returns what it printed."""
    line = inside(root, [("-t", "sysfs", "-o", "ro", "sys", root / "sys")], command, apart=apart)
    done = subprocess.run(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    return done.stdout


@pytest.fixture
def root(tmp_path):
    """Debian with a user, who may use sudo, and with the repository at a URL."""
    fresh = make_root(HOME / "fresh", "--variant=minbase", f"--include={PACKAGES}")
    call("cp", "-a", fresh, root := tmp_path / "root")
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(CERTIFICATES, root / "etc/mirror.crt")
    for name in "/etc/hosts", "/etc/resolv.conf":
        shutil.copy(name, root / "etc")
    call(
        "git", "clone", "--bare", "--single-branch", "--no-local", CHECKOUT, root / "srv/tiled.git"
    )
    run_in(root, "useradd", "--create-home", "--shell=/bin/bash", "--uid=1000", "reader")
    run_in(root, "install", "--directory", "--owner=reader", FOLDER)
    yield root
    shutil.rmtree(root)


def first_and_last_lines(root, source):
    """Those that install for the reader, and for the system. Lays out what they start from."""
    service = f"sudo bash -ec {shlex.quote(SERVICE_FROM_A_WHEEL)}\n{INSTALL.splitlines()[-1]}"
    if source == "git":
        return WHEEL.replace(A_WHEEL, URL), service.replace(A_WHEEL, URL)
    run_in(root, *as_reader(f"python3 -m venv ~/maker && ~/maker/bin/pip wheel --no-deps {URL}"))
    return WHEEL, service


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_tutorial_works_as_typed(source, root, host, tmp_path):
    demo, install = first_and_last_lines(root, source)
    assert "Every packet is accounted for." in run_in(root, *as_reader(demo))

    for name, text in ("tiled.toml", FIRST_CONFIG), ("count.py", PROGRAM):
        (root / FOLDER[1:] / name).write_text(text)
    alone = "sh", "-ec", 'ip link set lo up; exec "$@"', "sh"
    said = run_in(root, *alone, *as_reader(ACTIVATE + TWO_TERMINALS), apart=["--net"])
    assert "\nhello\n[b'again\\n'] from 127.0.0.1\nlost: 0\n" in said

    run_in(root, *as_reader(ACTIVATE + install))
    assert (root / "etc/tiled/tiled.toml").read_text() == SECOND_CONFIG

    network = "modprobe virtio_net; ip address add 192.0.2.1/24 dev eth0; ip link set eth0 up"
    typed = as_reader(f"{ACTIVATE}tiled devices\n{LOOK}timeout 600 python count.py\necho Done.")
    command = "sh", "-ec", f'{network}; "$@" || journalctl --unit=tiled | cat', "sh", *typed
    machine.lay_cable(host, "192.0.2.2")
    how = {"kernel": "6.1", "systemd": True, "root": root}
    with machine.beside(host, command, console := tmp_path / "console", **how) as guest:
        for _ in range(600):  # nothing tells another host that `tiled recv` has attached
            if guest.poll() is not None:
                break
            host.run("bash", "-c", SEND)
            time.sleep(3)
    print(said := console.read_text(errors="replace"))
    assert "xdp" in said and re.search("in +eth0 +fast", said)
    assert re.search(r"\nhello\n(?s:.*)lost: 0\nDone.", said)
