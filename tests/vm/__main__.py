"""scripts/test-vm"""

import argparse
import os
import subprocess
import sys

from tests.card.profiles import LAB_PROFILES
from tests.vm import machine
from tests.vm.cards import CARDS
from tests.vm.debian import KERNELS, MachineError

CARD_TESTS = "tests/vm/test_cards.py tests/vm/test_xdp.py"
MODEL_TESTS = "tests/vm/test_model.py tests/vm/test_connectx.py tests/vm/test_main_job.py"
PYTEST = (
    *(sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--color=no"),
    *("--disable-plugin-autoload", "-p", "timeout"),  # the others take long to load there
    *("-p", "tests.vm.at_once"),
)


def parse():
    parser = argparse.ArgumentParser(
        prog="scripts/test-vm",
        description="Runs tests on Debian's kernels, under QEMU's software emulation: those marked "
        "`vm`, or with --card those of the providers on a real driver and those that all "
        "providers share. Other arguments go to pytest.",
        allow_abbrev=False,
    )
    parser.add_argument("--card", action="append", default=[], choices=CARDS, help="repeatable")
    parser.add_argument(
        "--kernel",
        metavar="VERSION",
        help=f"{', '.join(KERNELS)}, or a package of this host's suite. Default: the newest of "
        "these with a card, else linux-image-amd64",
    )
    parser.add_argument(
        "--matrix",
        action="store_true",
        help="the xdp provider's tests for QEMU's cards on every kernel, or for those named",
    )
    parser.add_argument("--tune", choices=("latency", "rate"), help="for the shared tests")
    parser.add_argument("--systemd", action="store_true", help="boot with systemd as init")
    parser.add_argument("--timeout", type=int, default=3600, metavar="SECONDS", help="for one boot")
    parser.add_argument("--run", nargs=argparse.REMAINDER, help="run this command instead")
    return parser.parse_known_args()


def main():
    options, for_pytest = parse()
    cards = options.card or [name for name in CARDS if name not in LAB_PROFILES] * options.matrix
    if options.matrix:
        kernels, tests = list(KERNELS), ["-o", f"testpaths={CARD_TESTS}"]
    elif LAB_PROFILES.keys() & cards:
        kernels, tests = list(KERNELS)[-1:], ["-o", f"testpaths={MODEL_TESTS} tests/daemon"]
    elif cards:
        kernels, tests = list(KERNELS)[-1:], ["-o", f"testpaths={CARD_TESTS} tests/daemon"]
    else:
        kernels, tests = ["linux-image-amd64"], ["-o", "testpaths=tests/vm", "-m", "vm"]

    if options.tune:
        os.environ["TILED_TEST_TUNE"] = options.tune

    # Compiling takes twenty times as long in the guest.
    os.environ.update(machine.COMPILER_ENVIRONMENT)  # a card's model uses that cache too
    if subprocess.run([sys.executable, "-m", "tests.warm"]).returncode:
        return 1
    if not options.run:  # and so does pytest's rewriting of the tests, which it caches
        collect = [*PYTEST, *tests, *for_pytest, "--collect-only"]
        subprocess.run(
            collect, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""}, stdout=subprocess.DEVNULL
        )
    command, failed = options.run or [*PYTEST, *tests, *for_pytest], 0
    for kernel in [options.kernel] if options.kernel else kernels:
        print(f"test-vm: {', '.join([kernel, *cards])}", flush=True)
        how = {"cards": cards, "systemd": options.systemd, "timeout": options.timeout}
        try:
            failed = machine.run(command, kernel=kernel, **how) or failed
        except MachineError as error:
            print(f"test-vm: {error}", file=sys.stderr)
            failed = 1
    return failed


sys.exit(main())
