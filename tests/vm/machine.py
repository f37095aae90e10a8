"""Boots Debian's kernel under QEMU's software emulation, and runs one command in it as root.

The guest sees this host's files, read-only, under a layer in memory that takes its changes. It has
no network cards but those of the lab, whose cables end in the guest itself or at a test's own host.
"""

import lzma
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.card.profiles import LAB_PROFILES
from tests.connectx.launch import Model
from tests.support.netns import Namespace
from tests.vm import debian
from tests.vm.cards import CARDS, VIRTIO, macs_of, plug_in, plug_in_peer
from tests.vm.debian import HOME, MachineError, call, fetch_kernel, release_of

ROOT = Path(__file__).parents[2]
# One CPU, as QEMU and as LLVM name it: what is compiled outside for it is used inside.
QEMU_CPU, LLVM_CPU = "Nehalem", "nehalem"
COMPILER_ENVIRONMENT = {"TILED_CPU": LLVM_CPU, "TILED_CACHE_DIR": str(HOME / "cache")}
PASSED_ON = ("TILED_TEST_FULL", "TILED_TEST_TUNE", "TILED_TEST_CAPTURE", "PATH")
BOOT_MODULES = ("virtio_pci", "9pnet_virtio", "9p", "overlay")
TOOLS = ("qemu-system-x86_64", "busybox", "cpio", "depmod", "modprobe", "apt-get", "dpkg-deb")
SYSTEMD = "/lib/systemd/systemd"
SLOW_UNITS = (
    *("ldconfig.service", "systemd-hwdb-update.service", "systemd-journal-catalog-update.service"),
    *("systemd-udev-trigger.service", "systemd-tmpfiles-setup.service", "timers.target"),
)

INIT = """#!/busybox sh
set -e
/busybox mkdir -p /bin /host /changes /new
/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /host
mount -t tmpfs -o mode=755 changes /changes
mkdir /changes/upper /changes/work
mount -t overlay -o lowerdir=/host{root},upperdir=/changes/upper,workdir=/changes/work root /new
mount -t proc proc /new/proc
mount -t sysfs sys /new/sys
mount -t devtmpfs dev /new/dev
mkdir -p /new/dev/shm /new/dev/pts /new/usr/lib/modules /new/vm
mount -t devpts pts /new/dev/pts
mount -t tmpfs -o mode=1777 shm /new/dev/shm
mount -t tmpfs -o mode=755 run /new/run
mount -t 9p -o trans=virtio,version=9p2000.L job /new/vm
mount -o bind /host{modules} /new/usr/lib/modules
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr
cp /busybox /new/run/busybox
mkdir -p /new/run/systemd/system.control
cp /new/vm/job.service /new/run/systemd/system.control/
{prepare}
exec switch_root /new {init}
"""

JOB = """#!/bin/sh
/run/busybox stty -onlcr
/run/busybox ip link set lo up
/sbin/modprobe tun
cd {folder} && env -i {environment} {command} </dev/null
echo $? >/vm/status
/run/busybox poweroff -f
"""

UNIT = """[Unit]
Wants=basic.target
After=basic.target
[Service]
ExecStart=/bin/sh /vm/job
StandardInput=tty
TTYPath=/dev/console
"""
# What the host's files say of the host is not true of the guest.
FORGET_HOST = "rm -f /new/.dockerenv /new/etc/fstab"


def write_initramfs(kernel, job, init, busybox):
    tree = job / "initramfs"
    (tree / "modules").mkdir(parents=True)
    shutil.copy(busybox, tree / "busybox")
    query = ("modprobe", "-d", kernel, "-S", release_of(kernel), "--show-depends", "--all")
    needed = re.findall(r"^insmod (.+?\.ko\S*)", call(*query, *BOOT_MODULES).decode(), re.MULTILINE)
    for order, module in enumerate(dict.fromkeys(needed)):
        with (lzma.open if module.endswith(".xz") else open)(module, "rb") as file:
            (tree / "modules" / f"{order:02}.ko").write_bytes(file.read())
    (tree / "init").write_text(init)
    (tree / "init").chmod(0o755)
    names = "\n".join(str(path.relative_to(tree)) for path in sorted(tree.rglob("*")))
    archive = call("cpio", "--create", "--format=newc", input=names.encode(), cwd=tree)
    (job / "initrd").write_bytes(archive)


def _cards(stack, job, names):
    """QEMU's arguments. The guest's second serial port is QEMU's monitor, to pull cables with."""
    room = stack.enter_context(Namespace())
    room.sysctl("net/ipv6/conf/default/disable_ipv6", 1)
    stack.enter_context(room.entered())
    monitor = f"socket,path={str(job / 'monitor').replace(',', ',,')}"
    return [
        *("-M", "q35", "-chardev", f"{monitor},id=monitor,server=on,wait=off"),
        *("-monitor", "chardev:monitor"),
        *("-chardev", f"{monitor},id=lead", "-serial", "chardev:lead"),
        *(argument for name in names if CARDS[name].device for argument in plug_in(name, room)),
    ]


def _models(stack, job, names):
    """The models among these cards, and QEMU's arguments for them."""
    models, arguments = [], []
    for number, name in enumerate((name for name in names if name in LAB_PROFILES), 1):
        headers = debian.fetch_mlx5_headers()
        models.append(Model(stack, job, name, macs_of(name)[0], headers, number))
        arguments += *models[-1].arguments, *plug_in_peer(name)
    return models, arguments


def _emulator(cards, memory):
    if not LAB_PROFILES.keys() & cards:
        return debian.fetch_qemu() if cards else ["qemu-system-x86_64"]
    return [
        *debian.fetch_vfio_qemu(),
        *("-object", f"memory-backend-memfd,id=ram,size={memory}M,share=on"),
        *("-M", "memory-backend=ram", "-device", "virtio-serial-pci"),
    ]


@contextmanager
def _prepared(command, *, kernel, cards=(), systemd=False, memory=3072, cpus=2, root=None):
    """Yields QEMU's command line, the folder that the guest has at /vm, and the cards' models."""
    missing = [tool for tool in (*TOOLS, *[SYSTEMD] * systemd) if not shutil.which(tool)]
    if missing:
        raise MachineError(f"missing {', '.join(missing)}. scripts/test installs the packages.")
    if os.uname().machine != "x86_64":
        raise MachineError("the guest runs this host's programs, and only x86-64 is set up.")
    unpacked, emulator = fetch_kernel(kernel), _emulator(cards, memory)
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    environment |= COMPILER_ENVIRONMENT | {"HOME": "/root", "LANG": "C.UTF-8"}
    environment |= {"TILED_VM": "1", "CI": "true"}  # so that what is missing fails, and is seen
    environment |= {"TILED_TEST_CARDS": " ".join(cards)}
    with tempfile.TemporaryDirectory(prefix="tiled-vm-") as scratch, ExitStack() as stack:
        job = Path(scratch)
        (job / "job.service").write_text(UNIT)
        (job / "job").write_text(
            JOB.format(
                folder=shlex.quote("/" if root else str(ROOT)),
                environment=shlex.join(f"{name}={value}" for name, value in environment.items()),
                command=shlex.join(map(str, command)),
            )
        )
        init = INIT.format(
            modules=shlex.quote(str((unpacked / "lib" / "modules").resolve())),
            root=shlex.quote(str(root.resolve())) if root else "",
            prepare=FORGET_HOST if systemd else "",
            init=f"{SYSTEMD} --unit=job.service" if systemd else "/bin/sh /vm/job",
        )
        write_initramfs(unpacked, job, init, shutil.which("busybox"))
        options = "console=ttyS0 quiet loglevel=2 panic=-1 mitigations=off systemd.show_status=no"
        options += "".join(f" systemd.mask={unit}" for unit in SLOW_UNITS)
        options += " mlx5_core.prof_sel=1"  # or mlx5_ib makes thousands of keys in advance
        options += " init_on_alloc=0"  # the emulated CPU is slow to clear pages
        models, plugs = _models(stack, job, cards)  # first, since this may fetch packages
        share = "local,security_model=none,multidevs=remap,mount_tag="
        qemu = [
            *(*emulator, "-accel", "tcg,thread=multi", "-cpu", QEMU_CPU),
            *("-smp", str(cpus), "-m", str(memory)),
            *("-nodefaults", "-no-reboot", "-display", "none"),
            *("-serial", "stdio", "-append", options, "-initrd", job / "initrd"),
            *("-kernel", next((unpacked / "boot").glob("vmlinuz-*"))),
            *("-virtfs", f"{share}host,path=/,readonly=on"),
            *("-virtfs", f"{share}job,path={scratch.replace(',', ',,')}"),
            *(_cards(stack, job, cards) if cards else ()),
            *plugs,
        ]
        yield qemu, job, models


def run(command, *, timeout=1100, **machine):
    """Return the command's exit status. With `systemd`, that is init, and the command a unit."""
    with _prepared(command, **machine) as (qemu, job, models):
        status = boot(qemu, job, timeout, [fd for model in models for fd in model.fds])
        return max([status, *(model.finish() for model in models)])


def lay_cable(peer, address):
    """Gives the host `peer` an interface, wire0, for a guest to plug into."""
    peer.ip("tuntap add wire0 mode tap", "link set wire0 up", f"address add {address}/24 dev wire0")


@contextmanager
def beside(peer, command, console, disk=None, **machine):
    """Yields QEMU's process, while the guest's eth0 is on the cable that was laid at `peer`.

    The guest's output goes to the file `console`. With `root`, it sees that folder as its own.
    """
    plugs = "-netdev", "tap,id=cable,ifname=wire0,script=no,downscript=no"
    plugs += "-device", f"{VIRTIO},netdev=cable,romfile="
    if disk:
        plugs += "-drive", f"if=virtio,format=raw,cache=unsafe,file={disk}"
    with _prepared(command, **machine) as (qemu, _, _), open(console, "wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with peer.popen(*qemu, *plugs, **streams) as guest:
            try:
                yield guest
            finally:
                guest.kill()


def boot(qemu, job, timeout, fds=()):
    """Run the guest, and return the exit status that its job left."""
    try:
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=timeout, pass_fds=fds)
    except subprocess.TimeoutExpired:
        raise MachineError(f"the guest still ran after {timeout} s. See --timeout.") from None
    if not (job / "status").exists():
        raise MachineError("the guest stopped before its command ended.")
    return int((job / "status").read_text())
