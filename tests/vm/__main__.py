"""scripts/test-vm"""

import argparse
import os
import subprocess
import sys

from tests.vm import machine


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/test-vm",
        description="Runs the tests marked `vm` on Debian's kernel, under QEMU's software "
        "emulation. Other arguments go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--kernel", default="linux-image-amd64", metavar="PACKAGE")
    parser.add_argument("--systemd", action="store_true", help="boot with systemd as init")
    parser.add_argument("--timeout", type=int, default=1100, metavar="SECONDS")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="run this command instead")
    options, for_pytest = parser.parse_known_args()

    # Compiling takes twenty times as long in the guest.
    environment = os.environ | machine.COMPILER_ENVIRONMENT
    if subprocess.run([sys.executable, "-m", "tests.warm"], env=environment).returncode:
        return 1
    pytest = [sys.executable, "-m", "pytest", "-m", "vm", "-p", "no:cacheprovider", "--color=no"]
    pytest += ["--disable-plugin-autoload", "-p", "timeout"]  # the others take long to load there
    command = options.run or [*pytest, *(for_pytest or ["tests/vm"])]
    try:
        return machine.run(
            command, kernel=options.kernel, systemd=options.systemd, timeout=options.timeout
        )
    except machine.MachineError as error:
        print(f"test-vm: {error}", file=sys.stderr)
        return 1


sys.exit(main())
