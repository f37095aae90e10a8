"""tiled include-dir"""

from pathlib import Path


def main() -> None:
    """Print the folder that holds tiled.h, for a compiler's -I."""
    print(Path(__file__).resolve().parents[1] / "include")
