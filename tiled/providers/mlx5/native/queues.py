"""The compiled half. The barriers stand where libmlx5's cq.c and qp.c have them, once a batch."""

from tiled.providers.mlx5.native.receiving import arm, disarm, receive, refill
from tiled.providers.mlx5.native.sending import complete, flush, reserve, submit

__all__ = ["arm", "complete", "disarm", "flush", "receive", "refill", "reserve", "submit"]
