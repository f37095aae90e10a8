"""tiled template"""

import os
import re
import sys
from pathlib import Path
from typing import Final, Literal

from tiled.errors import ResourceError

FOLDER: Final = Path(__file__).parents[1] / "templates"
HIDDEN_FROM_UNITS: Final = ("/home/", "/root/", "/tmp/")  # by ProtectHome and PrivateTmp

Name = Literal[
    "tiled.toml",
    "tiled.service",
    "tiled@.service",
    "tiled.sysusers",
    "prometheus.yml",
    "alerts.yml",
    "dashboard.json",
]


def _own_command() -> str:
    """How a unit runs this installation."""
    is_script = Path(sys.argv[0]).name == "tiled"
    program = os.path.abspath(sys.argv[0] if is_script else sys.executable)
    if not re.fullmatch(r"[\w./+-]+", program, re.ASCII):
        raise ResourceError(
            f"a unit cannot name {program!r}. Install tiled under a path of letters, digits "
            "and _./+-, such as /opt/tiled."
        )
    for path in program, os.path.realpath(sys.executable):
        if path.startswith(HIDDEN_FROM_UNITS):
            print(
                f"tiled: the unit hides {path} from the service, so it will not start. "
                "Install tiled under /opt, with the distribution's Python.",
                file=sys.stderr,
            )
            break
    return program if is_script else f"{program} -P -m tiled"


def main(name: Name, /) -> None:
    """Print the sample config, a file for systemd, or one for Prometheus or Grafana.

    Parameters
    ----------
    name
        The file. A unit runs the installation that prints it.
    """
    text = (FOLDER / name).read_text()
    if name.endswith(".service"):
        text = text.replace("/usr/local/bin/tiled", _own_command())
        text = re.sub(r"(?m)^Documentation=.*\n", "", text)  # a wheel has no manual
    print(text, end="")
