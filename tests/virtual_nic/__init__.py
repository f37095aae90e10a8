"""A virtual ConnectX, under the unmodified libibverbs, libmlx5 and pyverbs.

shim.c       preloaded into a program: carries its uverbs commands to the model
server.py    the model's process: the TAP devices, the sockets and fault injection
uverbs.py    the kernel's part: contexts, memory regions, queues (flows.py: rules)
engine.py    the card's loop, over the compiled queues of tests/card/
launch.py    starts all this, for a test or for scripts/with-virtual-nic

scripts/with-virtual-nic makes two TAP devices in the current network namespace: mlx0 is the host's
interface, and wire0 the far end of its cable. Unmodified dpdk-testpmd drives the card too.

    --profile   inline header   completion   offloads
    newer       none            128 bytes    all
    older       18 bytes        64 bytes     all but multi-packet sends
    bare        18 bytes        64 bytes     none

The older one also sees a first fragment's ports, and pins as Linux 6.1 does. Each counts the bytes
and transactions that a packet would cost on PCIe. --late US holds back sends and completions by up
to that long, from --seed. When a receive queue is empty, the wire pauses for up to half a second
before it drops. TILED_TEST_FULL=1 scripts/test tests/mlx5/test_mistakes.py makes deliberate
mistakes in the driver, and checks that each fails a test.
"""
