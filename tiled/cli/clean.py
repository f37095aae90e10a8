"""tiled clean"""

from tiled.cli.options import ConfigFile, RunDir, run_dir_of
from tiled.shm.mapping import mib
from tiled.supervisor.resources.run_dir import choose, clean
from tiled.words import counted


def main(*, run_dir: RunDir = None, config: ConfigFile = None) -> None:
    """Remove the shared memory that a stopped daemon kept for its consumers."""
    folder = choose(run_dir_of(run_dir, config))
    count, size = clean(folder)
    removed = f"Removed {counted(count, 'segment')} ({mib(size)})."
    print(removed if count else f"Nothing is left of {folder}.")
