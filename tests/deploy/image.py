"""Builds the Containerfile with buildah, on a base that is made here from Debian's packages."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import tiled
from tests.deploy import CHECKOUT, HOME
from tests.support.needs import need_tool
from tests.vm.debian import call
from tests.vm.roots import SUITE, make_root

BASE = f"docker.io/library/debian:{SUITE}-slim"  # Debian's minbase variant, as is our root
NAME, PAUSE = f"localhost/tiled:{tiled.__version__}", "localhost/pause:1"
CERTIFICATES = "/etc/ssl/certs/ca-certificates.crt"


class Image(NamedTuple):
    root: Path
    environment: dict[str, str]
    user: str
    entrypoint: list[str]
    command: list[str]


def pip_settings(certificates):
    """A pip.conf that leads to the same index as this host's."""
    index = os.environ.get("PIP_INDEX_URL")
    return f"[global]\ncert = {certificates}\n" + f"index-url = {index}\n" * bool(index)


class Store:
    """buildah's images, in a folder of the test's."""

    def __init__(self, folder):
        self.folder = folder
        places = f"--root={folder}/images", f"--runroot={folder}/run", "--storage-driver=vfs"
        self._command = need_tool("buildah"), *places

    def _buildah(self, *arguments):
        return call(*self._command, *arguments).decode().strip()

    def _from_files(self, name, source, *settings):
        working = self._buildah("from", "scratch")
        self._buildah("copy", working, source, "/")
        self._buildah("config", *settings, working)
        self._buildah("commit", "--rm", working, name)

    def build(self):
        path = "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
        self._from_files(BASE, make_root(HOME / "minbase", "--variant=minbase"), "--env", path)
        (settings := self.folder / "pip.conf").write_text(pip_settings("/run/mirror.crt"))
        lent = (
            f"--volume={settings}:/etc/pip.conf:ro",
            f"--volume={CERTIFICATES}:/run/mirror.crt:ro",
        )
        how = "--isolation=chroot", "--pull-never", f"--tag={NAME}"
        subprocess.run([*self._command, "build", *how, *lent, CHECKOUT], check=True)
        return self

    def unpacked(self):
        config = json.loads(self._buildah("inspect", "--type=image", NAME))["OCIv1"]["config"]
        return Image(
            Path(self._buildah("mount", self._buildah("from", "--pull-never", NAME))),
            dict(each.split("=", 1) for each in config["Env"]),
            *(config[key] for key in ("User", "Entrypoint", "Cmd")),
        )

    def archives(self):
        """Of tiled's image, and of one whose process holds a pod's namespaces."""
        sleep = json.dumps(["/busybox", "sleep", str(2**31 - 1)])
        self._from_files(PAUSE, shutil.which("busybox"), "--entrypoint", sleep)
        archives = {NAME: self.folder / "tiled.tar", PAUSE: self.folder / "pause.tar"}
        for name, archive in archives.items():
            self._buildah("push", name, f"oci-archive:{archive}:{name}")
        return list(archives.values())
