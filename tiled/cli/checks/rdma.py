"""Whether calls and segments could use RDMA here. The daemon needs none of it."""

from collections.abc import Iterator

from tiled.cli.checks.finding import Finding
from tiled.errors import ResourceError
from tiled.host import rdma_devices
from tiled.rdma.library import find_pyverbs
from tiled.rdma.paths import addresses_of


def rdma() -> Iterator[Finding]:
    ports = [port for device in rdma_devices() for port in device.ports]
    for port in ports:
        name, addresses = (
            f"port {port.number} of {port.device} ({port.link_layer})",
            addresses_of(port),
        )
        if port.state == "active" and addresses:
            yield Finding("rdma", "ok", f"{name} has {', '.join(addresses)}")
        else:
            trouble = "has no address for RDMA" if port.state == "active" else f"is {port.state}"
            yield Finding("rdma", "ok", f"{name} {trouble}, so calls and segments cannot use it")
    try:
        if ports:
            yield Finding("rdma", "ok", f"pyverbs is in {find_pyverbs()}")
    except ResourceError as error:
        yield Finding("rdma", "advice", f"{error}. Only rdma=True in calls and segments needs it")
