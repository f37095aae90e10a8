"""The machine code that a wheel brings, so that a consumer needs no compiler.

`hatch_build.py` makes it. It calls CPython only by name, so one build serves every version. It is
part of the install, and is trusted as the Python files beside it are.
"""

import logging
from pathlib import Path
from typing import Final

from tiled.jit.artifact import Build
from tiled.jit.machine import ARCH, GENERIC_CPU, cpu_features

log = logging.getLogger("tiled")

FOLDER: Final = Path(__file__).with_name("code")  # a checkout has none
MODULES: Final = (
    "tiled.rpc.native.engine",
    "tiled.blocks.native.exports",
    "tiled.captures.native.exports",
    "tiled.feeds.native.exports",
    "tiled.client.native.builtins",
    "tiled.segments.native.access",
)

# LLVM's CPUs, the best first, with what each needs as /proc/cpuinfo spells it.
_X86_64_V3: Final = (
    "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3 avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"
)
CPUS: Final = {
    "x86_64": {"x86-64-v3": _X86_64_V3, GENERIC_CPU: ""},
    "aarch64": {GENERIC_CPU: ""},
}


def file_name(module: str, cpu: str) -> str:
    return f"{module}-{ARCH}-{cpu}.bin"


def best_cpu(features: str) -> str:
    present = set(features.split())
    return next(cpu for cpu, needs in CPUS[ARCH].items() if present.issuperset(needs.split()))


def find(module: str) -> Build | None:
    if module not in MODULES or not FOLDER.is_dir():
        return None
    path = FOLDER / file_name(module, best_cpu(cpu_features()))
    if not (build := Build.read(path)):
        log.warning(
            "%s is missing or damaged, or tiled's files were changed after it was built, so this "
            "process needs code from the compiler. Install tiled again.",
            path,
        )
    return build
