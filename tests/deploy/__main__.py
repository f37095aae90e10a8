"""scripts/test-install"""

import argparse
import shutil
import subprocess
import sys

from tests.deploy import CHECKOUT, PACKAGES, WHEELS
from tests.vm.debian import MachineError, call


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
        "hugetlbfs, likewise. container: the Containerfile and the Kubernetes manifests, in "
        "namespaces. Other arguments go to pytest.",
    )
    parser.add_argument("what", choices=["package", "system", "container"])
    options, for_pytest = parser.parse_known_args()
    tests = f"tests/deploy/check_{options.what}.py"
    if options.what == "container":
        return subprocess.run([sys.executable, "-m", "pytest", tests, *for_pytest]).returncode
    try:
        build_packages() if options.what == "package" else fetch_wheels()
    except MachineError as error:
        sys.exit(f"test-install: {error}")
    guest = CHECKOUT / "scripts/test-vm", "--systemd", "--kernel=6.18"
    return subprocess.run([*guest, tests, *for_pytest]).returncode


sys.exit(main())
