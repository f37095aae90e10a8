"""A virtual ConnectX, under the unmodified libibverbs, libmlx5 and pyverbs.

    shim.c       preloaded into a program: carries its uverbs commands to the model
    server.py    the model's process: the TAP devices, the sockets and fault injection
    uverbs.py    the kernel's part: contexts, memory regions, queues (flows.py: rules)
    engine.py    the card's part, compiled: moves frames (receive.py, send.py, completions.py)
    launch.py    starts all this, for a test or for scripts/with-virtual-nic

It shares no layout or constant with `tiled.providers.mlx5`, so that a mistake there is not
repeated here.
"""
