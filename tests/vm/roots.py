"""Fresh Debian roots, made by mmdebstrap in .tools/."""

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
