"""Which of the card's ways to spare the bus are used, from `tune` and what the card can do."""

from typing import NamedTuple

from tiled.config.schema import InterfaceConfig
from tiled.providers.mlx5.device import Capabilities


class Tuning(NamedTuple):
    for_rate: bool
    compression: bool
    strides: bool
    multi_packet: bool

    @property
    def timestamps(self) -> bool:
        """Compressed completions share one."""
        return not (self.compression or self.strides)


def tuning_for(settings: InterfaceConfig, can: Capabilities) -> Tuning:
    rate = settings.tune == "rate"
    return Tuning(
        rate,
        rate and can.compression,
        settings.wants_strides and can.strides,
        rate and can.multi_packet,
    )
