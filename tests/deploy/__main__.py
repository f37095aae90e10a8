"""scripts/test-install"""

import argparse
import shutil
import subprocess
import sys

from tests.deploy import CHECKOUT, PACKAGES, WHEELS
from tests.vm.debian import MachineError, call

OUTSIDE_THE_GUEST = "container", "kubernetes", "tutorial"  # those that need one start their own


def build_packages():
    shutil.rmtree(PACKAGES, ignore_errors=True)
    for revision in "12":
        call(CHECKOUT / "scripts/package", "--revision", revision, "--output", PACKAGES)


def fetch_wheels():
    """The guest has no network."""
    locked = call("uv", "export", "--frozen", "--no-emit-project", "--no-hashes", cwd=CHECKOUT)
    pip = "uv", "tool", "run", "--python=/usr/bin/python3", "pip", "download"
    call(*pip, f"--dest={WHEELS}", "--requirement=/dev/stdin", "hatchling", input=locked)


def main():
    parser = argparse.ArgumentParser(
        prog="scripts/test-install",
        description="package: the .deb, under systemd in a guest. system: scripts/install and "
        "hugetlbfs, likewise. container: the image, with the manifests' pods in namespaces. "
        "kubernetes: the image and the manifests on a cluster whose node is a guest. tutorial: "
        "the tutorial, in a fresh Debian. Other arguments go to pytest.",
    )
    parser.add_argument("what", choices=["package", "system", *OUTSIDE_THE_GUEST])
    options, for_pytest = parser.parse_known_args()
    tests = f"tests/deploy/check_{options.what}.py"
    if options.what in OUTSIDE_THE_GUEST:
        return subprocess.run([sys.executable, "-m", "pytest", tests, *for_pytest]).returncode
    try:
        build_packages() if options.what == "package" else fetch_wheels()
    except MachineError as error:
        sys.exit(f"test-install: {error}")
    guest = CHECKOUT / "scripts/test-vm", "--systemd", "--kernel=6.18"
    return subprocess.run([*guest, tests, *for_pytest]).returncode


sys.exit(main())
