"""scripts/test-arm64"""

import argparse
import os
import shlex
import sys
import tempfile
from pathlib import Path

from tests.vm import machine
from tests.vm.arm64_root import CHECKOUT, EMULATORS, HOME, PYTHON, ROOT, prepare
from tests.vm.debian import MachineError

CPU = "neoverse-n1"  # as both QEMU and LLVM name it
# A nanosecond for each instruction. By the wall's clock, a daemon's start can outlast its
# consumers' patience. The price is that the two CPUs take turns.
COUNTED_CLOCK = "-accel", "tcg", "-icount", "shift=0"
WALL_CLOCK = "-accel", "tcg,thread=multi"
CACHE = HOME / "cache"  # compiled code outlasts the guest
ENVIRONMENT = {
    "TILED_CPU": CPU,
    "TILED_CACHE_DIR": "/cache",
    "TILED_VM": "1",
    "CI": "true",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "PATH": "/usr/bin:/usr/sbin:/bin:/sbin",
}
PYTEST = (
    *(PYTHON, "-m", "pytest", "-p", "no:cacheprovider", "--color=no", "--timeout=900"),
    *("--disable-plugin-autoload", "-p", "timeout"),
)
TESTS = (
    *("tests/deploy/check_arm64.py", "tests/ops/test_sandbox.py", "tests/client", "tests/tile"),
    *(f"tests/daemon/test_{name}.py" for name in ("echo", "frames", "sending", "waiting")),
)
LEFT_OUT = (
    "tests/client/test_promises.py::test_the_wheel_ships_the_header",  # it needs PyPI
    "tests/client/test_loading.py::test_a_consumer_works_where_executable_memory",  # and Linux 6.3
)
# Its threads hand a lock to and fro, and each time would wait out the other CPU's whole turn.
CONTENDING = "tests/client/test_compiled.py::test_python_and_compiled_threads_share_a_channel"

# /new is Debian's root here, so the checkout and the compile cache are shares of their own.
MOUNTS = """mkdir -p /checkout /changes/ours /changes/our-work
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 checkout /checkout
mount -t overlay -o lowerdir=/checkout,upperdir=/changes/ours,workdir=/changes/our-work - /new{}
mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000 cache /new/cache
"""


def emulate_machine(command, timeout, clock):
    """On Debian's arm64 kernel, with no network card."""
    with tempfile.TemporaryDirectory(prefix="tiled-vm-") as scratch:
        job, checkout = Path(scratch), shlex.quote(str(CHECKOUT))
        (job / "job.service").touch()
        environment = shlex.join(f"{name}={value}" for name, value in ENVIRONMENT.items())
        words = {"folder": checkout, "environment": environment, "command": shlex.join(command)}
        (job / "job").write_text(machine.JOB.format(**words))
        init = machine.INIT.format(
            modules="/lib/modules", prepare=MOUNTS.format(checkout), init="/bin/sh /vm/job"
        )
        machine.write_initramfs(ROOT, job, init, ROOT / "bin/busybox")
        qemu = [
            *(EMULATORS / "usr/bin/qemu-system-aarch64", "-M", "virt", "-cpu", CPU),
            *(*clock, "-smp", "2", "-m", "4096", "-nodefaults"),
            *("-no-reboot", "-display", "none", "-serial", "stdio", "-initrd", job / "initrd"),
            *("-append", "console=ttyAMA0 quiet loglevel=2 panic=-1 mitigations=off"),
            *("-kernel", next((ROOT / "boot").glob("vmlinuz-*"))),
        ]
        for tag, path in {"host": ROOT, "checkout": CHECKOUT, "cache": CACHE, "job": job}.items():
            share = f"local,security_model=none,multidevs=remap,mount_tag={tag}"
            share += ",readonly=on" * (tag in ("host", "checkout"))
            qemu += "-virtfs", f"{share},path={str(path).replace(',', ',,')}"
        return machine.boot(qemu, job, timeout)


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/test-arm64",
        description="Runs tests on Debian for arm64, under QEMU's software emulation. Other "
        "arguments go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--timeout", type=int, default=4 * 3600, metavar="SECONDS")
    parser.add_argument(
        "--wall-clock", action="store_true", help="run both CPUs at once; tests may time out"
    )
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="run this command instead")
    options, for_pytest = parser.parse_known_args()
    clock = WALL_CLOCK if options.wall_clock else COUNTED_CLOCK
    try:
        if os.geteuid():
            raise MachineError("unpacking Debian needs root.")
        prepare()
        for folder in CACHE, ROOT / "cache":
            folder.mkdir(exist_ok=True)
        if options.run:
            return emulate_machine(options.run, options.timeout, clock)
        if emulate_machine([PYTHON, "-m", "tests.warm"], options.timeout, WALL_CLOCK):
            raise MachineError("compiling in the guest failed.")
        left_out = LEFT_OUT if options.wall_clock else (*LEFT_OUT, CONTENDING)
        chosen = "-o", f"testpaths={' '.join(TESTS)}", *(f"--deselect={each}" for each in left_out)
        status = emulate_machine([*PYTEST, *chosen, *for_pytest], options.timeout, clock)
        if status or for_pytest or options.wall_clock:
            return status
        return emulate_machine([*PYTEST, CONTENDING], options.timeout, WALL_CLOCK)
    except MachineError as error:
        print(f"test-arm64: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
