"""What `tiled.assemble` and `tiled.feed` know of a stream's packets. A format is only data."""

from tiled.formats.fields import Bits
from tiled.formats.rows import counter, spead, vdif
from tiled.formats.sequenced import IEX_TP, MDP3, MOLDUDP64, RTP, Sequenced

__all__ = ["IEX_TP", "MDP3", "MOLDUDP64", "RTP", "Bits", "Sequenced", "counter", "spead", "vdif"]
