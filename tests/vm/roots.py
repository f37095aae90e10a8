"""Fresh Debian roots, made by mmdebstrap in .tools/."""

import shlex
import shutil

from tests.vm.debian import KEYRING, MachineError, call, mirror

SUITE = "bookworm"


def make_root(folder, *options):
    """Makes `folder`, unless it is there. The options are mmdebstrap's."""
    if not folder.exists():
        if not shutil.which("mmdebstrap"):
            raise MachineError("missing mmdebstrap. Run: apt install mmdebstrap")
        print(f"Making a Debian root in {folder}", flush=True)
        shutil.rmtree(unfinished := folder.with_suffix(".new"), ignore_errors=True)
        folder.parent.mkdir(parents=True, exist_ok=True)
        source = f"deb [signed-by={KEYRING}] {mirror()} {SUITE} main"
        # What it mounts in the folder must not outlive it, even if it is killed.
        call("unshare", "--mount", "mmdebstrap", "--mode=root", *options, SUITE, unfinished, source)
        unfinished.rename(folder)
    return folder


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
