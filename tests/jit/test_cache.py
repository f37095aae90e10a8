"""The compile cache: where it is, what it follows, and its removal."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import need_root
from tests.support.programs import ROOT
from tiled.jit.folder import cache_folder

LOAD = "import sys, tiled.jit; print(tiled.jit.load('mine.code').value(), 'numba' in sys.modules)"


@pytest.fixture
def package(tmp_path):
    """A compiled module, `mine.code`, whose export returns the VALUE of `mine.value`."""
    (package := tmp_path / "mine").mkdir()
    (package / "code.py").write_text(
        "from tiled.jit.compiled import export\nfrom mine.value import VALUE\n"
        "@export\ndef value() -> int:\n    return VALUE\n"
    )
    (package / "value.py").write_text("VALUE = 1")
    return package


@pytest.fixture
def run(tmp_path):
    """Runs a script beside that package. Returns what it printed, and how often it compiled."""

    def run(script=LOAD):
        extra = {"TILED_CACHE_DIR": str(tmp_path / "cache"), "PYTHONPATH": str(ROOT)}
        command = sys.executable, "-B", "-c", script
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | extra, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip(), done.stderr.count("compiling")

    return run


def test_it_follows_imported_files_and_spares_a_warm_start_numba(tmp_path, package, run):
    assert [run(), run()] == [("1 False", 1), ("1 False", 0)]
    (package / "value.py").write_text("VALUE = 2")
    assert run() == ("2 False", 1)
    (damaged,) = (tmp_path / "cache").glob("*.bin")
    damaged.write_bytes(damaged.read_bytes()[:-9])
    assert run() == ("2 False", 1)


def test_another_version_of_a_compiler_compiles_again(tmp_path, package, run):
    assert run() == ("1 False", 1)
    for name in "numba", "llvmlite":
        installed = importlib.metadata.distribution(name)
        original = Path(installed.locate_file(name))
        (copy := tmp_path / name).mkdir()  # ahead of the installed one on the path
        for entry in original.iterdir():
            if entry.name not in ("_version.py", "__pycache__"):
                (copy / entry.name).symlink_to(entry)
        text = (original / "_version.py").read_text()
        assert installed.version in text
        (copy / "_version.py").write_text(text)
        assert run() == ("1 False", 0)
        (copy / "_version.py").write_text(text.replace(installed.version, installed.version + "9"))
        assert run() == ("1 False", 1)


def test_threads_that_load_at_once_share_one_compile_and_one_library(package, run):
    script = """if True:
        from concurrent.futures import ThreadPoolExecutor
        import tiled.jit
        with ThreadPoolExecutor(8) as pool:
            libraries = list(pool.map(tiled.jit.load, ["mine.code"] * 8))
        print(len({each.address("value") for each in libraries}))
    """
    assert run(script) == ("1", 1)


def test_removing_it_harms_neither_a_compile_nor_loaded_code(tmp_path, package, run):
    removal = f"import shutil; shutil.rmtree({str(tmp_path / 'cache')!r})"
    (package / "value.py").write_text(f"{removal}\nVALUE = 3")  # the compiler runs this
    script = f"""if True:
        import tiled.jit
        library = tiled.jit.load("mine.code")
        {removal}
        tiled.jit.warm("mine.code")
        print(library.value())
    """
    assert [run(script), run()] == [("3", 2), ("3 False", 0)]


@pytest.mark.parametrize("shared", ["above/parent/cache", "above/parent", "above"])
@pytest.mark.parametrize("by_link", [False, True])
def test_a_folder_that_others_could_replace_is_refused(
    shared, by_link, tmp_path, monkeypatch, caplog
):
    (folder := tmp_path / "above/parent/cache").mkdir(parents=True)
    (link := tmp_path / "link").symlink_to(folder)
    monkeypatch.setenv("TILED_CACHE_DIR", str(link if by_link else folder))
    for mode in 0o777, 0o775:
        (tmp_path / shared).chmod(mode)
        assert cache_folder().resolve() != folder
    assert f"others can write {tmp_path / shared}." in caplog.text
    (tmp_path / shared).chmod(0o1777)  # as /tmp: nobody can move what is ours
    assert (cache_folder().resolve() == folder) == (shared != "above/parent/cache")
    (tmp_path / shared).chmod(0o755)
    assert cache_folder().resolve() == folder


def test_a_folder_below_another_users_is_refused(tmp_path, monkeypatch):
    need_root()
    monkeypatch.setenv("TILED_CACHE_DIR", str(tmp_path / "cache"))
    shutil.chown(tmp_path, "nobody")
    assert cache_folder().parent != tmp_path and not list(tmp_path.iterdir())


def test_the_folders_that_it_makes_are_private_under_any_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("TILED_CACHE_DIR", str(tmp_path / "new/cache"))
    before = os.umask(0)
    try:
        assert cache_folder() == tmp_path / "new/cache"
    finally:
        os.umask(before)
    assert (tmp_path / "new").stat().st_mode & 0o777 == 0o700


def installed_in(folder, *, only=False):
    """LOAD, as if tiled's environment were `folder`."""
    setting = "os.environ['TILED_INSTALLED_ONLY'] = '1'" if only else "pass"
    return f"import os, sys; sys.prefix = {str(folder)!r}; {setting}; {LOAD}"


def test_installed_code_is_used_unless_others_can_write_it(tmp_path, package, run):
    (installed := tmp_path / "tiled-compiled").mkdir(0o755)
    assert run(installed_in(tmp_path, only=True)) == ("1 False", 1)
    assert run(installed_in(tmp_path)) == ("1 False", 0)
    assert not (tmp_path / "cache").exists()
    installed.chmod(0o775)
    assert run(installed_in(tmp_path)) == ("1 False", 1)


def test_the_service_never_runs_code_from_its_users_cache(tmp_path, package, run):
    assert run() == ("1 False", 1)
    with pytest.raises(AssertionError, match="sudo tiled compile"):
        run(installed_in(tmp_path, only=True))
