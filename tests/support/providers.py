"""Rigs by name, for tests that every provider must pass."""

from tests.support.rig import veth_rig
from tests.support.rig_card import MODELS, PLUGGED_IN, card_rig
from tests.support.rig_mlx5 import USUAL_PROFILE, USUAL_TUNE, mlx5_rig

# In the lab, its cards stand in for the providers.
PROVIDERS = PLUGGED_IN or ("socket", "xdp", "mlx5")
FAST = PLUGGED_IN or ("xdp", "mlx5")
VARIANTS = PLUGGED_IN or ("socket", "xdp", "xdp-generic", "mlx5", "mlx5-older", "mlx5-rate")


def rig_for(name, *, queues=None, **settings):
    if name in MODELS:
        return card_rig(name, **{"provider": "mlx5", "tune": USUAL_TUNE} | settings)
    if name in PLUGGED_IN:
        return card_rig(name, **settings)
    provider, _, variant = name.partition("-")
    if name == "mlx5-rate":
        return mlx5_rig(tune="rate", striding=True, **settings)
    if provider == "mlx5":
        return mlx5_rig(profile=variant or USUAL_PROFILE, **{"tune": USUAL_TUNE} | settings)
    if variant:
        settings["xdp_mode"] = variant
    return veth_rig(provider, queues=queues or settings.get("tiles", 1), **settings)
