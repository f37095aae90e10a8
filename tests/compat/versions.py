"""The release and today's code, each as a tree that programs can be run from."""

import fcntl
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.daemon import prepared
from tests.support.needs import need, need_tool
from tests.support.programs import ROOT, Program

RELEASE, FIRST_RELEASE = "c069b44", "2c36720"
HERE = Path(__file__).parent


@dataclass(frozen=True)
class Version:
    root: Path

    @property
    def variables(self):
        """With these, `import tiled` finds this tree, whatever the current folder."""
        return {"PYTHONPATH": str(self.root), "PYTHONSAFEPATH": "1"}

    def run(self, host, *arguments):
        """What Python prints with these arguments."""
        environment = os.environ | self.variables
        return host.run(sys.executable, *arguments, env=environment, timeout=280).stdout

    @contextmanager
    def started(self, daemon, *command):
        """A program on the daemon's host, which finds that daemon. Killed at the end."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with daemon.host.entered():
            environment = daemon.environment | self.variables
            process = Program(list(map(str, command)), env=environment, **pipes)
        with process:
            try:
                yield process
            finally:
                process.kill()

    def python(self, daemon, *arguments):
        return self.started(daemon, sys.executable, "-u", *arguments)

    def start_daemon(self, daemon):
        daemon.environment |= self.variables
        return daemon.start()

    @contextmanager
    def daemon(self, host, *channels, **options):
        with prepared(host, *channels, **options) as daemon:
            yield self.start_daemon(daemon)

    def compile_c(self, source, output):
        """Against this version's tiled.h."""
        command = [sys.executable, "-m", "tiled", "include-dir"]
        include = subprocess.check_output(command, env=os.environ | self.variables, text=True)
        assert Path(include.strip()).is_relative_to(self.root.resolve())
        flags = "-Wall", "-Werror", f"-I{include.strip()}"
        subprocess.run([need_tool("cc"), *flags, source, "-o", output], check=True)
        return output


def check_out(commit):
    """Always to the same path, which is part of the compile cache's key."""
    tree = ROOT / ".tools" / f"release-{commit}"
    tree.parent.mkdir(exist_ok=True)
    with open(tree.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests run in several processes
        if not tree.exists():
            git = need_tool("git"), "-c", f"safe.directory={ROOT}", "-C", ROOT
            archive = subprocess.run([*git, "archive", commit], capture_output=True)
            need(not archive.returncode, f"commit {commit} (git fetch --unshallow)")
            unpacked = tempfile.mkdtemp(dir=tree.parent)
            subprocess.run(["tar", "-xC", unpacked], input=archive.stdout, check=True)
            os.rename(unpacked, tree)
    return Version(tree)
