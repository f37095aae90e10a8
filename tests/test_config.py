"""The config as people save it, and as they get it wrong."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tiled import ConfigError
from tiled.config import ChannelConfig, Group, InterfaceConfig, Rate, from_dict, load
from tiled.config.schema import DaemonConfig

CLEAN = """\
[daemon]
trusted = ["@1000"]

[[interface]]
name = "eth0"
provider = "xdp"
xdp_mode = "zero-copy"
cpus = [3]

[[channel]]
name = "quotés"
ports = [9000]
groups = ["ff3e::1"]
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        (tmp_path / "my.toml").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return load(tmp_path / "my.toml")

    return read


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace('"xdp"', '"XDP"').replace("zero-copy", "Zero_Copy"),
        CLEAN.replace("[9000]", '["9000"]'),
        CLEAN.replace("[9000]", '"9000-9000"'),
        CLEAN.replace("[9000]", "9000").replace("[3]", "3").replace('["@1000"]', '"@1000"'),
        CLEAN.replace('["ff3e::1"]', '{ group = "FF3E:0::1" }'),
        CLEAN.replace("[[channel]]", "[channel]").replace("[[interface]]", "[interface]"),
    ],
)
def test_other_ways_to_save_it_give_the_same_config(read, saved):
    config = read(saved)
    assert config == read(CLEAN)
    assert config.channel == (ChannelConfig("quotés", (9000,), groups=(Group("ff3e::1"),)),)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ports", "prots", "channel.'quotés': unknown key 'prots'. Did you mean 'ports'?"),
        ("[daemon]", "[Daemon]", "unknown key 'Daemon'. Did you mean 'daemon'?"),
        ("ports = [9000]", "", "the key 'ports' is missing"),
        ("[9000]", "[70000]", "'quotés'.ports: 70000 is not a whole number from 1 to 65535"),
        ("[9000]", "[true]", "ports: true is not"),
        ("[9000]", '"9-1"', "runs backwards"),
        ("[9000]", '"1-65535"', "more than 4096 ports"),
        (
            "[9000]",
            "[9000]\ndepth = 2000000",
            "depth: 2000000 is not a whole number from 1 to 1048576",
        ),
        ("ff3e::1", "192.0.2.1", "groups: 192.0.2.1 is not a multicast group"),
        ("[9000]", '[9000]\naddress = "239.1.1.1"', "belongs in 'groups'"),
        ("[9000]", '[9000]\nsend_rate = "fast"', "is not a rate"),
        ("[9000]", '[9000]\nsend_rate = "200 MBps"', "may mean bytes"),
        ('"xdp"', '"dpdk"', "provider: 'dpdk' is not one of auto, mlx5, xdp, socket"),
        ("[3]", "[3]\ntiles = 2", "cpus: it has 1 CPU for 2 tiles"),
        ('"quotés"', '"a\\nb"', "is not printable"),
        ("[9000]", "[9000", "not valid TOML"),
        ("[9000]", "[" * 5000, "not valid TOML"),
        ("[9000]", "[9000]\n#" + "x" * (1 << 20), "above the limit of 1048576 bytes"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named_with_file_key_and_cause(read, old, new, message):
    with pytest.raises(ConfigError, match=r"my\.toml: ") as error:
        read(CLEAN.replace(old, new))
    assert message in str(error.value)


def test_another_encoding_is_named(read):
    with pytest.raises(ConfigError, match="line 11 is not UTF-8"):
        read(CLEAN.encode("latin-1"))


SSM = {"group": "232.1.1.1", "source": "192.0.2.7"}


@pytest.mark.parametrize(
    ("first", "second", "may_share"),
    [
        ({}, {}, False),
        ({}, {"address": "0.0.0.0"}, False),
        ({}, {"address": "192.0.2.1"}, True),
        ({"interface": "a"}, {"interface": "b"}, True),
        ({}, {"groups": "239.1.1.1"}, True),
        ({"groups": "239.1.1.1"}, {"groups": "239.1.1.1"}, False),
        ({"groups": SSM}, {"groups": "232.1.1.1"}, False),
        ({"groups": SSM}, {"groups": SSM | {"source": "192.0.2.8"}}, True),
        ({"groups": SSM, "interface": "a"}, {"groups": SSM, "interface": "b"}, True),
    ],
)
def test_channels_share_a_port_only_if_no_datagram_is_for_both(first, second, may_share):
    content = {"channel": [{"name": "a", "ports": 1, **first}, {"name": "b", "ports": 1, **second}]}
    if may_share:
        assert len(from_dict(content).channel) == 2
    else:
        with pytest.raises(ConfigError, match="port 1 is in both 'a' and 'b'"):
            from_dict(content)


def test_units_and_rounding():
    channel = {"name": "a", "ports": 1, "depth": 1000, "send_rate": "1.5 Gbit/s"}
    config = from_dict({"daemon": {"user_memory": "2 MiB"}, "channel": channel})
    assert config.daemon.user_memory == 2 << 20
    assert (config.channel[0].depth, config.channel[0].send_rate) == (
        1024,
        Rate(1_500_000_000, "bits"),
    )


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.dates(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["group", "offset"]), inner)
    ),
    max_leaves=4,
)
SECTIONS = {"daemon": DaemonConfig, "interface": InterfaceConfig, "channel": ChannelConfig}
KEYS = [(section, key) for section, kind in SECTIONS.items() for key in kind.__struct_fields__]
KEYS.remove(("channel", "ring_memory"))  # users write it as a depth


@pytest.mark.parametrize(("section", "key"), [*KEYS, ("metrics", "listen")])
@given(value=VALUES)
def test_any_value_is_taken_or_refused_by_its_key(section, key, value):
    required = {"interface": {"name": "a"}, "channel": {"name": "a", "ports": 1}}.get(section, {})
    try:
        from_dict({section: required | {key: value}})
    except ConfigError as error:
        assert key in str(error)


def test_the_example_loads_as_it_is_and_with_every_line_in_force(read):
    example = (Path(__file__).parents[1] / "config/tiled.toml").read_text()
    assert read(example).channel[0].ports == (9000, *range(9100, 9111))
    lines = [
        line.removeprefix("# ") if " = " in line or line.endswith("]]") else line
        for line in example.splitlines()
    ]
    assert read("\n".join(lines)).interface[0].cpus == (2, 3)


def test_a_dict_may_give_its_cpus_as_a_tuple():
    assert from_dict({"interface": {"name": "eth0", "cpus": (2, 3)}}).interface[0].tiles == 2


def test_every_key_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs/config.md").read_text()
    assert [key for _, key in KEYS if f"`{key}`" not in manual] == []


@pytest.mark.parametrize(
    ("written", "nanoseconds"),
    [
        (0, 0),
        ("0 us", 0),
        ("50 \N{MICRO SIGN}s", 50_000),
        ("50 \N{GREEK SMALL LETTER MU}s", 50_000),
        ("0.1s", 10**8),
        *((wrong, None) for wrong in (200, True, "soon", "-1 us", "1 us", "1 s", [0])),
    ],
)
def test_max_delay_is_0_or_a_time_that_a_nap_can_take(written, nanoseconds):
    keys = {"interface": [{"name": "eth0", "max_delay": written}]}
    if nanoseconds is None:
        with pytest.raises(ConfigError, match=r"max_delay.*not 0 or a time from 20 us to 100 ms"):
            from_dict(keys)
    else:
        assert from_dict(keys).interface[0].max_delay == nanoseconds
