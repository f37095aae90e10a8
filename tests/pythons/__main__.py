"""Installs tiled outside its checkout on each Python, and runs the demo and consumers there."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.pythons.interpreters import FREE_THREADED, ROOT, Failed, find, names, run

PROGRAMS = Path(__file__).with_name("programs")
SOURCES = ("wheel", "git")
QUICK = {"debian": ["git"], "conda-3.14": ["wheel"]}  # the oldest; the newest, from conda-forge
STRICT = "-Werror::DeprecationWarning"
CONFIG = "[metrics]\nlisten = false\n"


def make_repository(folder):
    """Of the working tree, by way of an sdist. Returns the sdist and the repository."""
    run("uv", "build", "--sdist", "--python", sys.executable, "--out-dir", folder, ROOT)
    (sdist,) = folder.glob("*.tar.gz")
    (tree := folder / "repository").mkdir()
    run("tar", "-xf", sdist, "-C", tree, "--strip-components=1", "--no-same-owner")
    git = "git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.test"
    for step in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "tiled"]:
        run(*git, *step)
    return sdist, tree


def make_wheel(sdist):
    run("uv", "build", "--wheel", "--python", sys.executable, "--out-dir", sdist.parent, sdist)
    return next(sdist.parent.glob("*.whl"))


class Trial:
    """One interpreter, with a whole install and one for consumers alone."""

    def __init__(self, python, folder):
        self.folder, self.whole, self.lean = folder, folder / "whole", folder / "lean"
        self.variables = {"PATH": os.defpath, "TILED_RUN_DIR": str(folder / "run")}
        for environment in self.whole, self.lean:
            run("uv", "venv", "--python", python, environment)

    def install(self, environment, *what):
        anew = "--reinstall-package", "tiled-net"
        return run("uv", "pip", "install", "--python", environment, *anew, *what, cwd=self.folder)

    def options(self, cache):
        cache = {"TILED_CACHE_DIR": str(self.folder / cache)}
        return {"cwd": self.folder, "env": self.variables | cache}

    @contextmanager
    def daemon(self):
        (config := self.folder / "tiled.toml").write_text(CONFIG)
        tiled, options = self.whole / "bin/tiled", self.options("daemon-cache")
        pipes = {"stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen([tiled, "run", "-c", config], **pipes, **options) as process:
            try:
                log = ""
                while "ready:" not in log:
                    if not (line := process.stderr.readline()):
                        raise Failed(f"the daemon did not start:\n{log}")
                    log += line
                yield
            finally:
                process.terminate()
                process.communicate()
                run(tiled, "clean", **options)

    def consume(self, environment, name):
        program = shutil.copy(PROGRAMS / name, self.folder)
        done = run(environment / "bin/python", STRICT, program, **self.options("unused-cache"))
        if done.stderr or (self.folder / "unused-cache").exists():
            raise Failed(f"{name} compiled tiled's code, or complained:\n{done.stderr}")

    def use(self, source, is_wheel):
        said = self.install(self.whole, source).stderr
        if not is_wheel and "Built tiled-net" not in said:
            raise Failed(f"this interpreter did not build tiled:\n{said}")
        self.consume(self.whole, "standard_library.py")
        run(self.whole / "bin/tiled", "demo", "--seconds", "0.3", **self.options("daemon-cache"))
        with self.daemon():
            self.consume(self.whole, "with_asyncio.py")
            self.consume(self.whole, "with_numba.py")
            if is_wheel:
                self.install(self.lean, "--no-deps", source, "numpy", "msgspec")
                self.consume(self.lean, "with_asyncio.py")
                self.consume(self.lean, "with_libraries.py")

    def expect_refusal(self, wheel):
        self.install(self.lean, "--no-deps", wheel)
        command = self.lean / "bin/python", "-c", "import tiled"
        said = subprocess.run(command, capture_output=True, text=True, cwd=self.folder).stderr
        if "ImportError: tiled cannot run on a free-threaded Python" not in said:
            raise Failed(f"the import was not refused:\n{said}")


def try_all(plan, folder):
    """Returns whether all went well."""
    pythons = {name: find(name) for name in plan}
    sdist, repository = make_repository(folder)

    def attempt(name):
        try:
            (folder / name).mkdir()
            trial, version = Trial(pythons[name], folder / name), run(pythons[name], "-V").stdout
            if name == FREE_THREADED:
                trial.expect_refusal(wheel.result())
                print(f"ok     {name}: refused at import", flush=True)
                return True
            # A URL of its own, or uv would take the wheel that another interpreter built.
            url = f"git+file://{shutil.copytree(repository, folder / name / 'repository')}"
            for source in plan[name]:
                trial.use(wheel.result() if source == "wheel" else url, source == "wheel")
                print(f"ok     {name} ({version.strip()}) from {source}", flush=True)
        except Failed as error:
            print(f"FAILED {name}: {error}", flush=True)
            return False
        return True

    with ThreadPoolExecutor(1) as builder, ThreadPoolExecutor(2) as pool:
        wheel = builder.submit(make_wheel, sdist)
        return all(list(pool.map(attempt, plan)))


def main():
    parser = argparse.ArgumentParser("scripts/test-pythons", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(names())}")
    parser.add_argument("--quick", action="store_true", help="only the oldest and the newest")
    parser.add_argument("--source", choices=SOURCES, help="install only from this")
    parser.add_argument("--find", choices=names(), metavar="NAME", help="only print its path")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names()):
        parser.error(f"there is no Python {min(unknown)!r}. There are: {', '.join(names())}.")
    sources = [options.source] if options.source else SOURCES
    plan = QUICK if options.quick else dict.fromkeys(options.names or names(), sources)
    try:
        if options.find:
            print(find(options.find))
            return 0
        with tempfile.TemporaryDirectory(prefix="tiled-pythons-") as folder:
            return 0 if try_all(plan, Path(folder)) else 1
    except Failed as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
