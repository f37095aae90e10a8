"""Python programs in processes of their own."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]

# The interpreter may lie where only root can read, so all is loaded before the user changes.
_BECOME = """
import os, tiled.client.calls, tiled.client.channel
tiled.client.calls.library()
os.setgroups({groups}); os.setresgid({uid}, {uid}, {uid}); os.setresuid({uid}, {uid}, {uid})
"""

ECHO = """
with tiled.attach("test", **{options}) as channel:
    print("ready")
    while True:
        channel.reply(channel.recv_batch())
"""


class Program(subprocess.Popen):
    def line(self):
        line = self.stdout.readline()
        assert line, f"it ended with status {self.wait()}"
        return line.strip()

    def tell(self, line=""):
        self.stdin.write(line + "\n")
        self.stdin.flush()

    def finish(self, timeout=60):
        """What else it printed. It must end well."""
        self.stdin.close()
        rest = self.stdout.read()
        assert self.wait(timeout) == 0, rest
        return rest.strip()


@contextmanager
def program(daemon, source, *, uid=None, groups=(), imports=""):
    """Run `source` with `tiled` imported and the daemon's run directory set. Killed at the end."""
    become = "" if uid is None else _BECOME.format(uid=uid, groups=list(groups))
    text = f"import tiled\n{imports}\n{become}\n{textwrap.dedent(source)}"
    environment = {**os.environ, "TILED_RUN_DIR": str(daemon.run_dir)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Program([sys.executable, "-u", "-c", text], env=environment, cwd=ROOT, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def echoing(daemon, **options):
    with program(daemon, ECHO.format(options=options)) as process:
        assert process.line() == "ready"
        yield process
