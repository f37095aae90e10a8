"""Compiles a consumer's modules into the wheel. See tiled/jit/prebuilt.py."""

import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

COMPILER_NEEDS = ("llvmlite", "msgspec", "numba", "numpy")


class Prebuild(BuildHookInterface):
    def dependencies(self) -> list[str]:
        wanted = self.metadata.core.dependencies_complex.values()
        return [str(each) for each in wanted if each.name in COMPILER_NEEDS]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="tiled-wheel-")
        if version == "editable":  # its source changes, so it uses the compile cache
            return
        sys.path.insert(0, self.root)
        from tiled.jit import cache, machine, prebuilt

        if machine.ARCH not in machine.ARCHES or sys.platform != "linux":
            raise OSError(f"tiled runs on Linux, on {' and '.join(machine.ARCHES)}.")
        cpus = list(prebuilt.CPUS[machine.ARCH])

        def build(module: str) -> None:
            for cpu, made in zip(cpus, cache.compile_for(cpus, module, {}, ""), strict=True):
                path = Path(self._folder.name, prebuilt.file_name(module, cpu))
                path.write_bytes(made.movable().to_bytes())

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(build, prebuilt.MODULES))
        build_data["force_include"][self._folder.name] = str(prebuilt.FOLDER.relative_to(self.root))
        build_data["tag"], build_data["pure_python"] = f"py3-none-linux_{machine.ARCH}", False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()
