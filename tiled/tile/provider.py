"""The provider that the loop is being compiled for: see `tiled.providers.base`."""

import importlib

from tiled.jit.compiled import options

_queues = importlib.import_module(options["queues"])

receive, refill = _queues.receive, _queues.refill
reserve, submit, flush, complete = _queues.reserve, _queues.submit, _queues.flush, _queues.complete
arm, disarm = _queues.arm, _queues.disarm
