"""What `tiled.assemble` and `tiled.feed` know of a stream's packets. A format is only data."""

from tiled.formats.fields import Bits
from tiled.formats.itch import ITCH50
from tiled.formats.requests import MoldRequests
from tiled.formats.rows import counter, spead, vdif, vita49
from tiled.formats.sbe_schema import sbe
from tiled.formats.schema import Schema
from tiled.formats.sequenced import (
    EOBI,
    IEX_TP,
    MDP3,
    MEMX,
    MIAX,
    MOLDUDP64,
    PILLAR,
    PITCH,
    RTP,
    Sequenced,
)

__all__ = [
    "EOBI",
    "IEX_TP",
    "ITCH50",
    "MDP3",
    "MEMX",
    "MIAX",
    "MOLDUDP64",
    "PILLAR",
    "PITCH",
    "RTP",
    "Bits",
    "MoldRequests",
    "Schema",
    "Sequenced",
    "counter",
    "sbe",
    "spead",
    "vdif",
    "vita49",
]
