"""Slow tests of installing and of AArch64, for scripts/test-install and scripts/test-arm64.

Their files are named check_*, so that a plain pytest does not collect them.
"""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
HOME = CHECKOUT / ".tools" / "deploy"
PACKAGES, WHEELS = HOME / "packages", HOME / "wheels"
