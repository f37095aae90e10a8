"""Debian for arm64, with PyPI's aarch64 wheels and the emulators that run it, in .tools/arm64."""

import shutil
import sys
from pathlib import Path

from tests.vm.debian import QEMU_SUITE, call, fetch_packages, release_of
from tests.vm.roots import make_root

CHECKOUT = Path(__file__).parents[2]
HOME = CHECKOUT / ".tools" / "arm64"
ROOT, EMULATORS = HOME / "root", HOME / "qemu"
PYTHON = "/usr/bin/python3"
PACKAGES = (
    *("linux-image-arm64", "busybox-static", "python3", "libseccomp2", "iproute2", "mount"),
    *("base-passwd", "bash", "coreutils", "dash", "grep", "libc-bin", "sed", "util-linux"),
    *("gcc", "g++", "libc6-dev", "libibverbs-dev", "ibverbs-providers", "python3-pyverbs"),
    *("ethtool", "ibverbs-utils", "iputils-ping", "openssl", "tshark"),
)
# What the packages' own scripts would have made. None of them is run.
LINKS = {"usr/bin/cc": "gcc", "usr/bin/c++": "g++"}
COPIES = {f"etc/{name}": f"usr/share/base-passwd/{name}.master" for name in ("passwd", "group")}


def _add_wheels(site):
    groups = "--group=test", "--prune=baseband"  # it has no wheel for aarch64
    locked = call("uv", "export", "--frozen", "--no-emit-project", *groups, cwd=CHECKOUT)
    wanted = ("--python-version=3.11", "--python-platform=aarch64-manylinux_2_36", "--no-build")
    call("uv", "pip", "install", *wanted, f"--target={site}", "--requirements=-", input=locked)
    (site / "checkout.pth").write_text(f"{CHECKOUT}\n")


def prepare():
    programs = ("qemu-system-arm", "qemu-system-common", "qemu-system-data", "qemu-user")
    fetch_packages(EMULATORS, QEMU_SUITE, programs)
    include = f"--include={','.join(PACKAGES)}"
    make_root(ROOT, "--variant=extract", "--architectures=arm64", "--skip=check/qemu", include)
    if (HOME / "prepared").exists():
        return
    for link, target in LINKS.items():
        (ROOT / link).unlink(missing_ok=True)
        (ROOT / link).symlink_to(target)
    for copy, source in COPIES.items():
        shutil.copy(ROOT / source, ROOT / copy)
    (ROOT / "etc/hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    for folder in "dev", "proc", "sys", "run", "root", "tmp", CHECKOUT.relative_to("/"):
        (ROOT / folder).mkdir(parents=True, exist_ok=True)
    (ROOT / "tmp").chmod(0o1777)
    call(EMULATORS / "usr/bin/qemu-aarch64", ROOT / "sbin/ldconfig", "-r", ROOT)
    call("depmod", "--basedir", ROOT, release_of(ROOT))
    _add_wheels(ROOT / "usr/local/lib/python3.11/dist-packages")
    if sys.version_info[:2] == (3, 11):  # bytecode is the same on every CPU, and slow to make there
        folders = ROOT / "usr/lib/python3.11", ROOT / "usr/local/lib"
        skipped = "/(tests?|scipy|mypy|mypyc|cuda|contrib|astropy)/"
        call(sys.executable, "-m", "compileall", "-qq", "-x", skipped, "-s", ROOT, "-p/", *folders)
    (HOME / "prepared").touch()
