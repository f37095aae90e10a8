"""How to start a process of our own."""

import sys
from pathlib import Path


def command_for(module: str, *arguments: str) -> list[str]:
    """Runs `main()` of that module from this very copy of tiled, whatever the current folder."""
    start = (
        "import sys; root = sys.argv.pop(); root in sys.path or sys.path.insert(0, root); "
        f"import {module} as module; module.main()"
    )
    return [sys.executable, "-P", "-c", start, *arguments, str(Path(__file__).parents[1])]
