"""Starts a virtual NIC in the current network namespace."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.card.profiles import PROFILES
from tiled.errors import ResourceError
from tiled.jit.folder import cache_folder

HERE = Path(__file__).parent


def build_shim():
    source = HERE / "shim.c"
    built = cache_folder() / f"shim-{hashlib.sha256(source.read_bytes()).hexdigest()[:16]}.so"
    if not built.exists():
        if not shutil.which("cc"):
            raise ResourceError("the virtual NIC's shim needs a C compiler. Install gcc.")
        fresh = built.with_suffix(f".{os.getpid()}")
        flags = ["-O2", "-Wall", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", fresh, "-ldl"], check=True)
        fresh.replace(built)
    return built


class VirtualNic:
    """Each method of `server.Orders` is a method here too, with keyword arguments."""

    def __init__(self, process, folder, profile):
        self.process, self.profile = process, profile
        self.environment = {
            "LD_PRELOAD": f"{folder}/shim.so {os.environ.get('LD_PRELOAD', '')}".strip(),
            "SYSFS_PATH": f"{folder}/sys",
            "SYSFS_PCI_DEVICES": f"{folder}/sys/bus/pci/devices",  # for DPDK
            "VIRTUAL_NIC": folder,
            "MLX5_CQE_SIZE": str(profile.entry_size),
        }

    def _answer(self):
        line = self.process.stdout.readline()
        if not line:
            raise ResourceError("the virtual NIC's model has ended; its error is above.")
        return json.loads(line)

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)

        def order(**arguments):
            print(json.dumps([name, arguments]), file=self.process.stdin, flush=True)
            return self._answer()

        return order


@contextmanager
def virtual_nic(profile="newer", seed=1):
    """Make the TAP devices mlx0 and wire0, both down, and serve them."""
    with tempfile.TemporaryDirectory(prefix="virtual-nic-") as folder:
        os.chmod(folder, 0o755)  # the daemon may become another user
        shutil.copy(build_shim(), f"{folder}/shim.so")
        os.chmod(f"{folder}/shim.so", 0o755)
        command = [sys.executable, "-m", "tests.virtual_nic.server", folder, profile, str(seed)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=HERE.parents[1], **pipes) as process:
            try:
                nic = VirtualNic(process, folder, PROFILES[profile])
                if (answer := nic._answer()) != "ready":
                    raise ResourceError(
                        f"cannot make the TAP devices mlx0 and wire0: {answer}. That needs "
                        "/dev/net/tun, CAP_NET_ADMIN and both names free: try `unshare -rn`."
                    )
                yield nic
            finally:
                process.kill()
