"""Packages of other Debian suites, unpacked into .tools/. The system's apt is left alone."""

import fcntl
import re
import shlex
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

HOME = Path(__file__).parents[2] / ".tools" / "vm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
KERNELS = {"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie", "6.18": "trixie-backports"}
QEMU_SUITE = "bookworm-backports"  # Debian 12's own QEMU has no igb
QEMU_PACKAGES = ("qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios")
VFIO_QEMU_SUITES = "trixie-backports", "trixie"  # a model outside QEMU needs 10.1 or later
MLX5_HEADERS = HOME / "mlx5-headers"
HEADERS_KERNEL = "6.12"  # the commands' layouts are the card's, and so the same in every kernel


class MachineError(Exception):
    pass


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, **options)
    if done.returncode:
        raise MachineError(f"{shlex.join(map(str, command))} failed: {done.stderr.decode()}")
    return done.stdout


def mirror():
    targets = call("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()
    if not targets:
        raise MachineError("apt knows no Debian mirror. Run `apt-get update` on a Debian host.")
    return targets[0].decode()


def _apt_options(scratch, *suites):
    """For an apt that knows only these suites, and has nothing installed."""
    (scratch / "lists" / "partial").mkdir(parents=True)
    sources = (f"deb [signed-by={KEYRING}] {mirror()} {suite} main\n" for suite in suites)
    (scratch / "sources.list").write_text("".join(sources))
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::Status": "/dev/null",
        "Dir::Cache": scratch,
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
    }
    options = [f"-o{key}={value}" for key, value in settings.items()]
    call("apt-get", *options, "--error-on=any", "update")
    return options


def _unpack(scratch, options, packages):
    print(f"test-vm: fetching {', '.join(packages[:4])}", flush=True)
    call("apt-get", *options, "download", *packages, cwd=scratch)
    for package in scratch.glob("*.deb"):
        call("dpkg-deb", "--extract", package, scratch / "unpacked")
    return scratch / "unpacked"


@contextmanager
def _scratch():
    HOME.mkdir(parents=True, exist_ok=True)
    with open(HOME / "lock", "w") as lock, tempfile.TemporaryDirectory(dir=HOME) as scratch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Path(scratch)


def _newest(options, version, kind="image", flavour="amd64"):
    names = call("apt-cache", *options, "pkgnames", f"linux-{kind}-{version}.").decode().split()
    plain = [name for name in names if re.fullmatch(rf"linux-{kind}-[\d.+deb-]+-{flavour}", name)]
    if not plain:
        raise MachineError(f"Debian's {KERNELS[version]} no longer has Linux {version}.")
    return max(plain, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def fetch_packages(folder, suite, packages):
    """`folder`, with these packages unpacked in it and none that they depend on."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            _unpack(Path(scratch), _apt_options(Path(scratch), suite), packages).rename(folder)
    return folder


def release_of(kernel):
    return next((kernel / "lib" / "modules").iterdir()).name


def fetch_kernel(name):
    """The folder of one of KERNELS, or of a package of the host's own suite."""
    folder = HOME / name
    with _scratch() as scratch:
        if folder.exists():
            return folder
        if name in KERNELS:
            options = _apt_options(scratch, KERNELS[name])
            image = _newest(options, name)
        else:
            depends = call("apt-cache", "depends", name).decode()
            options, image = (
                [],
                next(iter(re.findall(r"Depends: (linux-image-\d\S+)", depends)), name),
            )
        unpacked = _unpack(scratch, options, [image])
        if not (unpacked / "lib").exists():
            (unpacked / "lib").symlink_to("usr/lib")
        call("depmod", "--basedir", unpacked, release_of(unpacked))
        unpacked.rename(folder)
    return folder


def fetch_qemu():
    """The start of a command line for a QEMU that has every card of the lab."""
    if b'"igb"' in call("qemu-system-x86_64", "-device", "help"):
        return ["qemu-system-x86_64"]
    folder = HOME / "qemu"
    with _scratch() as scratch:
        if not folder.exists():
            _unpack(scratch, _apt_options(scratch, QEMU_SUITE), QEMU_PACKAGES).rename(folder)
    return [
        *("env", f"QEMU_MODULE_DIR={folder}/usr/lib/x86_64-linux-gnu/qemu"),
        folder / "usr/bin/qemu-system-x86_64",
        *("-L", folder / "usr/share/qemu", "-L", folder / "usr/share/seabios"),
    ]


def fetch_vfio_qemu():
    """The same for a QEMU that has vfio-user. It runs on its own suite's C library."""
    folder = HOME / "qemu-vfio"
    with _scratch() as scratch:
        if not folder.exists():
            options = [*_apt_options(scratch, *VFIO_QEMU_SUITES), "-t", VFIO_QEMU_SUITES[0]]
            wanted = "--simulate", "--no-install-recommends", "install", "qemu-system-x86"
            needed = re.findall(r"^Inst (\S+)", call("apt-get", *options, *wanted).decode(), re.M)
            libraries = [name for name in needed if name.startswith(("lib", "zlib"))]
            _unpack(scratch, options, [*QEMU_PACKAGES, *libraries]).rename(folder)
    libraries = folder / "usr/lib/x86_64-linux-gnu"
    return [
        *("env", f"QEMU_MODULE_DIR={libraries}/qemu", libraries / "ld-linux-x86-64.so.2"),
        *("--library-path", libraries, folder / "usr/bin/qemu-system-x86_64"),
        *("-L", folder / "usr/share/qemu", "-L", folder / "usr/share/seabios"),
    ]


def fetch_mlx5_headers():
    """The folder that has the layouts of a ConnectX's commands."""
    folder = MLX5_HEADERS
    with _scratch() as scratch:
        if not folder.exists():
            options = _apt_options(scratch, KERNELS[HEADERS_KERNEL])
            package = _newest(options, HEADERS_KERNEL, "headers", "common")
            next(_unpack(scratch, options, [package]).glob("usr/src/*/include/linux/mlx5")).rename(
                folder
            )
    return folder
