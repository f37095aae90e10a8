"""Runs a pod's one container as its manifest says, in namespaces, with no kubelet.

It applies the user, capabilities, read-only root, volumes and network, and the small limit on
locked memory that a runtime leaves. It does not apply cgroup limits or a seccomp profile.
"""

import os
import signal
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import yaml

from tests.deploy import CHECKOUT
from tests.vm.roots import inside


def manifests():
    """By kind."""
    files = (CHECKOUT / "packaging/kubernetes").glob("*.yaml")
    return {each["kind"]: each for file in files for each in yaml.safe_load_all(file.read_text())}


class Node:
    """`folder` stands for the node's root, and `host` is its network."""

    def __init__(self, image, host, folder):
        self.image, self.host, self.folder = image, host, folder

    def _source(self, volume):
        """mount's arguments, all but the last."""
        match volume:
            case {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}:
                (source := self.folder / path.lstrip("/")).mkdir(0o755, True, exist_ok=True)
                return "--bind", source
            case {"hostPath": {"path": "/dev/shm", "type": "Directory"}}:
                return "--bind", "/dev/shm"
            case {"configMap": {"name": name}}:
                found = manifests()["ConfigMap"]
                assert found["metadata"]["name"] == name
                (source := Path(tempfile.mkdtemp(dir=self.folder))).chmod(0o755)
                for file, text in found["data"].items():
                    (source / file).write_text(text)
                return "--bind", source
        raise AssertionError(f"cannot mount {volume}")

    def _command(self, spec):
        (container,), image = spec["containers"], self.image
        security, volumes = container["securityContext"], spec.get("volumes", ())
        sources = {volume["name"]: self._source(volume) for volume in volumes}
        mounts = [("-t", "sysfs", "-o", "ro", "sys", image.root / "sys")]
        for each in container.get("volumeMounts", ()):
            options = "-o", "ro" if each.get("readOnly") else "rw"
            mounts.append((*options, *sources[each["name"]], f"{image.root}{each['mountPath']}"))
        if security.get("readOnlyRootFilesystem"):
            mounts.append(("-o", "remount,bind,ro", image.root))

        assert security["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{name.lower()}" for name in security["capabilities"].get("add", ()))
        user, group = image.user.split(":")
        variables = image.environment | {e["name"]: e["value"] for e in container.get("env", ())}
        command = [
            *("prlimit", "--memlock=65536", "setpriv", f"--bounding-set=-all{added}"),
            f"--reuid={security.get('runAsUser', user)}",
            f"--regid={security.get('runAsGroup', group)}",
            *("--clear-groups", "--inh-caps=-all"),
            *["--no-new-privs"] * (not security.get("allowPrivilegeEscalation", True)),
            *("env", "-i", *map("=".join, variables.items())),
            *container.get("command", image.entrypoint),
            *container.get("args", image.command),
        ]
        return inside(image.root, mounts, command, apart=["--net"] * (not spec.get("hostNetwork")))

    @contextmanager
    def pod(self, spec, **options):
        """Yields the process that waits for the container. Leaving sends SIGTERM, as a kubelet."""
        with self.host.popen(*self._command(spec), text=True, **options) as process:
            try:
                yield process
                if process.poll() is None:
                    os.kill(first_process(process), signal.SIGTERM)
                    process.wait(spec.get("terminationGracePeriodSeconds", 30))
            except subprocess.TimeoutExpired:
                raise AssertionError("the pod did not end within its grace period") from None
            finally:
                process.kill()


def first_process(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
