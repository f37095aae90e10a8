"""A ConnectX's queues, keys and flow tables, compiled. Both models of the card stand on these.

    tests/virtual_nic/   gives them to a program through a shim, in place of the kernel
    tests/connectx/      gives them to the kernel's own drivers, as a PCI device under QEMU

They share no layout or constant with `tiled.providers.mlx5`, so that a mistake there is not
repeated here.

A wrong key, address, index or segment count gives an error entry; a missed doorbell gives nothing;
an overrun completion queue gives a fatal event.
"""
