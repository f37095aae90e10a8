"""scripts/install for the whole system, and pools on hugetlbfs: scripts/test-install system"""

from pathlib import Path

import tiled
from tests.deploy import CHECKOUT, WHEELS, guest
from tests.deploy.guest import HUGE, PAGES, free_huge_pages
from tests.vm.test_systemd import CONFIG, PATIENCE, SERVED, journal, put, run, unit
from tiled.abi.protocol import Status
from tiled.client import control

pytestmark = guest.MARKS

INSTALL = CHECKOUT / "scripts/install"
ENVIRONMENTS = Path("/usr/local/lib/tiled")


def test_install_serve_from_huge_pages_restart_and_uninstall():
    # Bytecode for every module would take minutes there.
    guest.administer(INSTALL, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(WHEELS), PIP_COMPILE="0")
    (environment,) = ENVIRONMENTS.iterdir()
    assert list(environment.glob("tiled-compiled/libtiled-exec-*.so"))
    put(CONFIG, SERVED)
    guest.mount_huge_pages_as_the_manual_says()

    with guest.peer_socket() as peer:
        run("systemctl enable --now tiled")
        guest.check_that_the_service_cannot_choose_its_code(environment)
        with tiled.attach("quotes", name="steady", reconnect=PATIENCE) as channel:
            peer.sendto(b"before", guest.ADDRESS)
            channel.sendto(*channel.recvfrom(timeout=PATIENCE))
            assert peer.recv(9) == b"before"
            (tile,) = control.report(None, Status())["tiles"]
            assert (tile["provider"], tile["rx_packets"]["fast"]) == ("xdp", 1)
            assert tile["huge_pages"] and free_huge_pages() < PAGES
            pools = {path.stat().st_ino for path in HUGE.iterdir()}

            # As after a change of CPU: the unit has root compile what is missing.
            (lost,) = environment.glob("tiled-compiled/tiled.routing.*.bin")
            lost.unlink()
            peer.sendto(b"unread", guest.ADDRESS)
            run("systemctl restart --no-block tiled")
            assert channel.recvfrom(timeout=PATIENCE)[0] == b"unread"
            guest.administer("systemctl", "start", "tiled")  # waits for the restart
            assert lost.stat().st_uid == 0
            peer.sendto(b"after", guest.ADDRESS)
            channel.sendto(*channel.recvfrom(timeout=PATIENCE))
            assert peer.recv(9) == b"after"
            assert {path.stat().st_ino for path in HUGE.iterdir()} == pools
            assert (channel.lost, channel.outages) == (0, 1)
        del channel  # it keeps the pool mapped

        guest.administer(INSTALL, "--uninstall")
    assert unit("ActiveState") == "inactive"
    assert not ENVIRONMENTS.exists() and not Path("/usr/local/bin/tiled").exists()
    assert not [*HUGE.iterdir(), *Path("/dev/shm").glob("tiled-*")]
    assert free_huge_pages() == PAGES
    assert CONFIG.read_text() == SERVED and "Traceback" not in journal()
