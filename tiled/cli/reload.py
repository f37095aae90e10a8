"""tiled reload"""

from tiled.abi.protocol import Reload
from tiled.cli.options import ConfigFile, RunDir, run_dir_of
from tiled.client import control


def main(*, run_dir: RunDir = None, config: ConfigFile = None) -> None:
    """Make the daemon read its config file again, as SIGHUP does."""
    changes = control.report(run_dir_of(run_dir, config), Reload())
    lines = [f"{how}: {', '.join(names)}" for how, names in changes.items() if names]
    print("Reloaded.", *lines or ["No channel changed."], sep="\n")
