"""What `ddpdoctor env` says of a container, as labelled lines."""

from __future__ import annotations

from collections import Counter

from ..evidence.survey import AllReduced, Node, Peers, Surveyed, Tools
from ..evidence.units import counted, size_text
from ..evidence.view import Evidence


def _devices(node: Node) -> str:
    names = [f"{count} x {name}" for name, count in Counter(node.devices).items()]
    driver = f"; driver {node.driver}" if node.driver else ""
    driver += f", for CUDA up to {node.driver_supports}" if node.driver_supports else ""
    return (", ".join(names) or "none; check and rehearse use a stand-in") + driver


def _torch(node: Node) -> str:
    if not node.torch:
        return "cannot be imported" if node.torch_error else "is not installed"
    return node.torch + (f", built for CUDA {node.built_for}" if node.built_for else "")


def lines(evidence: Evidence) -> list[tuple[str, str]]:
    node, machine = evidence.of(Surveyed)[0].node, evidence.machine
    shm = "has no limit of its own"
    if machine.shm_size is not None:
        shm = f"{size_text(machine.shm_size)}, {size_text(machine.shm_free or 0)} free"
    backends = [f"nccl {node.nccl}".strip() if b == "nccl" else b for b in node.backends]
    memory = f"{size_text(machine.memory_limit)} ({machine.memory_source})"
    found = [
        ("python", f"{node.python}; starts workers by {node.start_method}"),
        ("torch", _torch(node)),
        ("packages", ", ".join(f"{name} {version}" for name, version in node.packages.items())),
        ("devices", _devices(node)),
        ("backends", ", ".join(backends)),
        ("cpus", f"{machine.cpus} ({machine.cpus_source})"),
        ("memory", f"{memory}, {size_text(machine.free_memory)} free"),
        ("/dev/shm", shm),
        ("files", f"{node.open_file_limit:,} may be open (ulimit -n)"),
        ("network", ", ".join(node.interfaces + ["InfiniBand"] * node.has_infiniband)),
        ("variables", "\n".join(f"{name}={value}" for name, value in node.variables.items())),
        ("py-spy", evidence.of(Tools)[0].py_spy),
    ]
    for peers in evidence.of(Peers):
        hosts = counted(len({peer.host for peer in peers.nodes}), "host")
        found.append(("ranks", f"{len(peers.nodes)} of {peers.world_size} answered, on {hosts}"))
    for reduced in evidence.of(AllReduced):
        timing = f"{reduced.seconds * 1000:.1f} ms" if not reduced.error else "failed"
        found.append(("reduce", f"{size_text(reduced.size)} by {reduced.backend}: {timing}"))
    return [(label, text) for label, text in found if text]
