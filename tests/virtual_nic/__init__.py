"""A virtual ConnectX, under the unmodified libibverbs, libmlx5 and pyverbs.

shim.c       preloaded into a program: carries its uverbs commands to the model
server.py    the model's process: the TAP devices, the sockets and fault injection
uverbs.py    the kernel's part: contexts, memory regions, queues (flows.py: rules)
engine.py    the card's loop, over the compiled queues of tests/card/
launch.py    starts all this, for a test or for scripts/with-virtual-nic
"""
