"""Carries out the Containerfile's steps in fresh Debian roots, with no container engine."""

import json
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from tests.deploy import CHECKOUT, HOME
from tests.vm.debian import call
from tests.vm.roots import SUITE, make_root

BASE = f"docker.io/library/debian:{SUITE}-slim"  # Debian's minbase variant, as is our root
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# Lent to each RUN, so that it reaches the same package mirrors as this host.
HOST_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt")
HOST_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL")


@dataclass
class Image:
    root: Path
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": PATH})
    user: str = "0:0"
    entrypoint: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


def inside(root, mounts, command, *, apart=()):
    """A command line that runs `command` as process 1 of `root`. `mounts` are mount's arguments."""
    lines = [
        ("mount", "--bind", root, root),
        ("mount", "-t", "proc", "proc", root / "proc"),
        ("mount", "-t", "tmpfs", "-o", "mode=755", "dev", root / "dev"),
        ("cp", "-a", "/dev/null", "/dev/zero", "/dev/urandom", root / "dev"),
        ("cp", "-a", "/dev/fd", "/dev/stdin", "/dev/stdout", "/dev/stderr", root / "dev"),
        ("mount", "--mkdir", "-t", "tmpfs", "-o", "size=64m", "shm", root / "dev/shm"),
        *(("mount", *arguments) for arguments in mounts),
        ("exec", "chroot", root, *command),
    ]
    script = " && ".join(shlex.join(map(str, line)) for line in lines)
    spaces = "--mount", "--pid", "--ipc", "--uts", *apart
    return ["unshare", *spaces, "--fork", "--kill-child", "sh", "-c", script]


def _run(image, arguments, line):
    lent = image.root / "run/lent"
    lent.mkdir(exist_ok=True)
    certificates = shutil.copy(HOST_FILES[-1], lent)
    for file in HOST_FILES[:-1]:
        shutil.copy(file, image.root / "etc")
    variables = {name: os.environ[name] for name in HOST_VARIABLES if name in os.environ}
    variables |= {"PIP_CERT": f"/run/lent/{Path(certificates).name}"}
    variables |= arguments | image.environment
    command = "env", "-i", *map("=".join, variables.items()), "/bin/sh", "-c", line
    subprocess.run(inside(image.root, [], command), stdin=subprocess.DEVNULL, check=True)
    shutil.rmtree(lent)


def _copy_context(source, target):
    patterns = (CHECKOUT / ".dockerignore").read_text().replace("**/", "").split()
    ignored = shutil.ignore_patterns(*patterns)
    shutil.copytree(CHECKOUT / source, target, symlinks=True, ignore=ignored)


def _steps():
    text = (CHECKOUT / "Containerfile").read_text().replace("\\\n", "")
    return [line.split(None, 1) for line in text.splitlines() if line and line[0] != "#"]


def build(folder):
    """The last stage's image. A step that this does not understand is a failure."""
    base = make_root(HOME / "minbase", "--variant=minbase")
    stages, image, defaults, arguments = {}, None, {}, {}
    for step, rest in _steps():
        match step, rest.split():
            case "FROM", [name, *alias] if name == BASE:
                image, arguments = Image(folder / f"stage{len(stages)}"), {}
                stages[alias[-1] if alias else ""] = image
                call("cp", "-a", base, image.root)
            case "ARG", [word] if image is None:
                defaults.update([word.split("=")])
            case "ARG", [name]:
                arguments[name] = defaults[name]
            case "ENV", words:
                filled = (Template(word).substitute(arguments) for word in words)
                image.environment.update(word.split("=") for word in filled)
            case "RUN", _ if image.user == "0:0":
                _run(image, arguments, rest)
            case "COPY", [source, target]:
                _copy_context(source, f"{image.root}{target}")
            case "COPY", [stage, source, target]:
                origin = stages[stage.removeprefix("--from=")].root
                call("cp", "-aT", f"{origin}{source}", f"{image.root}{target}")
            case "USER", [user]:
                image.user = user
            case "ENTRYPOINT", _:
                image.entrypoint = json.loads(rest)
            case "CMD", _:
                image.command = json.loads(rest)
            case _:
                raise AssertionError(f"cannot carry out: {step} {rest}")
    return image
