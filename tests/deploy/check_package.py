"""The .deb's whole life, under systemd: scripts/test-install package"""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tiled
from tests.deploy import PACKAGES, guest
from tests.vm.test_systemd import CONFIG, PATIENCE, SERVED, journal, put, run, unit

pytestmark = guest.MARKS

ENVIRONMENTS = Path("/usr/lib/tiled")
FILES = (
    *("/usr/bin/tiled", "/usr/include/tiled.h", "/usr/lib/systemd/system/tiled@.service"),
    *("/usr/share/bash-completion/completions/tiled", "/usr/share/zsh/vendor-completions/_tiled"),
)


def dpkg(*arguments):
    said = guest.administer("dpkg", "--no-triggers", *arguments)
    assert "warning: unable to delete" not in said and "not empty" not in said


def test_install_serve_upgrade_under_traffic_and_remove():
    first, second = sorted(PACKAGES.glob("*.deb"))
    Path("/usr/sbin/policy-rc.d").unlink(missing_ok=True)  # a container's, which forbids restarts
    dpkg("--install", first)
    assert all(Path(file).exists() for file in FILES)
    assert unit("ActiveState") == "inactive"
    (old,) = ENVIRONMENTS.iterdir()
    put(CONFIG, SERVED)
    guest.mount_huge_pages_as_the_manual_says()

    with guest.peer_socket() as peer, ThreadPoolExecutor() as pool:
        run("systemctl enable --now tiled")
        guest.check_that_the_service_cannot_choose_its_code(old)
        pools = {path.stat().st_ino for path in guest.HUGE.iterdir()}
        assert pools and guest.free_huge_pages() < guest.PAGES
        upgraded, received = threading.Event(), []

        def send():
            count = 0
            while not upgraded.wait(0.05):
                peer.sendto(b"%d" % count, guest.ADDRESS)
                count += 1
            peer.sendto(b"end", guest.ADDRESS)
            return count

        def receive():
            while (datagram := channel.recvfrom(timeout=PATIENCE))[0] != b"end":
                received.append(int(datagram[0]))
            channel.sendto(*datagram)

        with tiled.attach("quotes", name="steady", reconnect=PATIENCE) as channel:
            sending, receiving = pool.submit(send), pool.submit(receive)
            try:
                dpkg("--install", second)
            finally:
                upgraded.set()
            receiving.result()
            assert peer.recv(9) == b"end"
            print(f"{sending.result()} datagrams were sent during the upgrade")
            assert sorted(received) == list(range(sending.result())) != []
            assert (channel.lost, channel.outages) == (0, 1)
        (new,) = ENVIRONMENTS.iterdir()
        assert new != old and CONFIG.read_text() == SERVED
        guest.check_that_the_service_cannot_choose_its_code(new)
        assert {path.stat().st_ino for path in guest.HUGE.iterdir()} == pools

        dpkg("--remove", "tiled-net")
        assert unit("ActiveState") == "inactive"
        assert "xdp" not in run("ip link show eth0")
    assert not any(Path(file).exists() for file in (*FILES, ENVIRONMENTS))
    assert not [*guest.HUGE.iterdir(), *Path("/dev/shm").glob("tiled-*")]
    assert CONFIG.exists() and "Traceback" not in journal()
    dpkg("--purge", "tiled-net")
    assert not CONFIG.parent.exists()
    assert not list(Path("/etc/systemd/system").glob("*.wants/tiled*"))
