"""What the tests of the package and of the installer share. They change the guest's system."""

import os
import pwd
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.deploy import CHECKOUT
from tests.support.netns import Namespace
from tests.vm.test_systemd import PATIENCE, journal, put, run, unit

MARKS = [
    pytest.mark.vm,
    pytest.mark.timeout(3000),
    pytest.mark.skipif(not os.environ.get("TILED_VM"), reason="run by scripts/test-install"),
]
ADDRESS = "192.0.2.1", 900  # of test_systemd's config
EMULATED = Path("/etc/systemd/system/tiled.service.d/emulated.conf")
HUGE, PAGES = Path("/dev/hugepages-tiled"), 64


def administer(*command, **variables):
    """Run an installer, and return what it printed."""
    if not EMULATED.exists():
        cpu = f"Environment=TILED_CPU={os.environ['TILED_CPU']}"
        put(EMULATED, f"[Service]\n{cpu}\nTimeoutStartSec=30min\n")  # compiling is slow here
    variables["PYTHONPATH"] = str(Path(__file__).with_name("borrowing"))
    done = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    print(said := done.stdout.decode())
    assert done.returncode == 0
    return said


def free_huge_pages():
    return int(Path("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages").read_text())


def mount_huge_pages_as_the_manual_says():
    manual = (CHECKOUT / "docs/operations.md").read_text()
    put("/etc/fstab", re.search(r"^none \S+ hugetlbfs .*\n", manual, re.MULTILINE)[0])
    run(f"mount {HUGE}")
    put("/proc/sys/vm/nr_hugepages", str(PAGES))
    assert free_huge_pages() == PAGES


@contextmanager
def peer_socket():
    """On another host, at the far end of eth0."""
    with Namespace() as far:
        run(f"ip link add eth0 type veth peer name wire0 netns {far.path}")
        try:
            run("ip address add 192.0.2.1/24 dev eth0")
            run("ip link set eth0 up")
            far.ip("address add 192.0.2.2/24 dev wire0", "link set wire0 up")
            with far.socket() as made:
                made.settimeout(PATIENCE)
                yield made
        finally:
            run("ip link delete eth0")
            print(journal())


def check_that_the_service_cannot_choose_its_code(environment):
    supervisor = Path("/proc", unit("MainPID"))
    assert str(environment) in (supervisor / "cmdline").read_text()
    assert supervisor.stat().st_uid == pwd.getpwnam("tiled").pw_uid != 0
    assert "TILED_INSTALLED_ONLY=1" in (supervisor / "environ").read_text().split("\0")
    assert len(list(environment.glob("tiled-compiled/tiled.tile.loop-*.bin"))) == 3
    as_tiled = "setpriv --reuid=tiled --regid=tiled --clear-groups"
    assert run(f"{as_tiled} find {environment} -writable") == ""
    assert "compiling" not in journal()
