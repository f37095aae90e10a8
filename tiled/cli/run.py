"""tiled run"""

from typing import Literal

from tiled.cli.options import ConfigFile, RunDir
from tiled.config import Config, load
from tiled.logs import configure_logging
from tiled.supervisor.main import run


def main(
    *,
    config: ConfigFile = None,
    run_dir: RunDir = None,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
) -> None:
    """Run the daemon in the foreground.

    Parameters
    ----------
    log_level
        The least severe lines to log.
    """
    configure_logging(log_level)
    loaded = load(config) if config else Config()
    run(loaded, config and config.absolute(), folder=run_dir)
