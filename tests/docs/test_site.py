"""scripts/site, in a namespace with no network."""

import re

import tiled
from tests.support.programs import ROOT


def test_the_site_builds_with_every_link_and_every_public_name(host, tmp_path):
    host.run(ROOT / "scripts/site", tmp_path, timeout=280)
    reference = (tmp_path / "docs/api.html").read_text()
    modules = tiled, tiled.aio, tiled.compiled, tiled.formats, tiled.rpc, tiled.segments
    names = [f"{module.__name__}.{name}" for module in modules for name in module.__all__]
    names += ["tiled.Channel.recv_batch", "tiled.Channel.settimeout"]
    assert [name for name in names if f'id="{name}"' not in reference] == []
    assert "<td>1 HELLO</td>" in (tmp_path / "docs/wire.html").read_text()
    assert not re.search(r'<(script|link)[^>]*="(https?:)?//', reference)


def test_a_folder_with_other_files_is_left_alone(host, tmp_path):
    (tmp_path / "mine").touch()
    assert host.run(ROOT / "scripts/site", tmp_path, check=False).returncode == 2
    assert (tmp_path / "mine").exists()
