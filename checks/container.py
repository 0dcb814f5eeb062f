"""What `ddpdoctor env` finds: settings that contradict the machine, and nodes that differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from ddpdoctor.evidence.survey import AllReduced, Node, Peers, Surveyed
from ddpdoctor.evidence.units import counted, numbered, size_text
from ddpdoctor.evidence.view import Evidence
from ddpdoctor.finding import Finding, Fix, Severity

from .common import grouped

_COMPARED: dict[str, tuple[Severity, Callable[[Node], object]]] = {
    "torch": ("error", lambda node: node.torch),
    "NCCL": ("error", lambda node: node.nccl),
    "Python": ("warning", lambda node: node.python),
    "the devices": ("warning", lambda node: ", ".join(node.devices) or "none"),
    "the driver": ("warning", lambda node: node.driver),
    "the packages": ("warning", lambda n: ", ".join(map(" ".join, n.packages.items()))),
    "/dev/shm": ("note", lambda node: size_text(node.shm_size)),
    "the open-file limit": ("note", lambda node: node.open_file_limit),
}


def findings(evidence: Evidence) -> Iterator[Finding]:
    nodes = [surveyed.node for surveyed in evidence.of(Surveyed)]
    nodes += [node for peers in evidence.of(Peers) for node in peers.nodes]
    for node in nodes:
        for finding in (*_of_variables(node), *_of_build(node)):
            finding.details += [("host", node.host)] * bool(evidence.of(Peers))
            yield finding
    for peers in evidence.of(Peers):
        yield from _of_peers(evidence, peers)


def _wrong(severity: Severity, title: str, advice: str) -> Finding:
    return Finding(severity, title, None, Fix(advice))


def _matches(wanted: str, interfaces: list[str]) -> bool:
    """NCCL and HCCL take prefixes; "=" asks for whole names, and "^" excludes."""
    names = wanted.lstrip("^=").split(",")
    is_exact = "=" in wanted[:2]
    chosen = [any(i == n if is_exact else i.startswith(n) for n in names) for i in interfaces]
    return not all(chosen) if wanted.startswith("^") else any(chosen)


def _of_variables(node: Node) -> Iterator[Finding]:
    variables = {name: value for name, value in node.variables.items() if value != "(set)"}
    for library in ("NCCL", "HCCL", "GLOO"):
        name = f"{library}_SOCKET_IFNAME"
        wanted = variables.get(name)
        if wanted and not _matches("=" * (library == "GLOO") + wanted, node.interfaces):
            is_used = library.lower() in node.backends and (library == "GLOO" or bool(node.devices))
            advice = f"Name one of {', '.join(node.interfaces)}, or unset it."
            title = f"{name}={wanted} matches no network interface"
            yield _wrong("error" if is_used else "warning", title, advice)
    wants_infiniband = "NCCL_IB_HCA" in variables or variables.get("NCCL_NET") == "IB"
    if wants_infiniband and not node.has_infiniband and variables.get("NCCL_IB_DISABLE") != "1":
        advice = "Pass it in with --device /dev/infiniband, or NCCL falls back to slow sockets."
        title = "NCCL is set up for InfiniBand, which this container does not have"
        yield _wrong("warning" if node.devices else "note", title, advice)
    if variables.get("NCCL_IB_DISABLE") == "1" and node.has_infiniband:
        yield _wrong(
            "note", "NCCL_IB_DISABLE=1 leaves InfiniBand unused", "Unset it if that works."
        )
    ascend = variables.get("ASCEND_RT_VISIBLE_DEVICES", "")
    order = [int(part) for part in ascend.split(",") if part.strip().isdigit()]
    if order != sorted(order):
        title = f"ASCEND_RT_VISIBLE_DEVICES={ascend} does not ascend, so no NPU is counted"
        yield _wrong("error", title, f"Write {','.join(map(str, sorted(order)))}.")
    visible = variables.get("CUDA_VISIBLE_DEVICES", "")
    named = [part for part in visible.split(",") if part.strip() not in ("", "-1")]
    if node.driver and node.built_for and len(named) > len(node.devices):
        title = f"CUDA_VISIBLE_DEVICES={visible}, but torch sees only {len(node.devices)}"
        yield _wrong("warning", title, "Inside a container, its GPUs are numbered from 0.")


def _of_build(node: Node) -> Iterator[Finding]:
    if node.torch_error:
        yield _wrong("error", f"torch fails: {node.torch_error}", "Install torch again.")
    if node.driver and node.torch and not node.built_for:
        advice = "Install a CUDA build of torch."
        yield _wrong("warning", f"there is a GPU, but torch {node.torch} cannot use it", advice)
    built, supported = (v.partition(".")[0] for v in (node.built_for, node.driver_supports))
    if built and supported and int(built) > int(supported):
        title = f"torch needs CUDA {node.built_for}, but the driver ends at {node.driver_supports}"
        yield _wrong("error", title, f"Update the driver, or install torch for CUDA {supported}.")
    for capability in node.unsupported:
        title = f"torch {node.torch} has no code for a GPU of capability {capability}"
        yield _wrong("error", title, "Install a build of torch that was compiled for this GPU.")
    if 0 < len(node.devices) < node.local_ranks:
        title = f"{node.local_ranks} ranks share {counted(len(node.devices), 'device')}"
        yield _wrong("error", title, f"Start with --nproc-per-node {len(node.devices)}.")


def _of_peers(evidence: Evidence, peers: Peers) -> Iterator[Finding]:
    missing = sorted(set(range(peers.world_size)) - {node.rank for node in peers.nodes})
    network = "Check the firewall, and that the *_SOCKET_IFNAME variables name a shared network."
    if peers.error:
        advice = f"Check MASTER_ADDR and MASTER_PORT, and that rank 0 runs. {network}"
        yield _wrong("error", f"the launch's store cannot be reached ({peers.error})", advice)
    elif missing:
        title = f"{numbered('rank', missing)} did not answer within {peers.waited:g} s"
        finding = _wrong("error", title, f"See whether that node started, and its log. {network}")
        finding.evidence["missing"] = missing
        yield finding
    elif errors := [r.error for r in evidence.of(AllReduced) if r.error] or (
        [] if evidence.of(AllReduced) else ["it hung or crashed"]
    ):
        yield _wrong("error", f"the all-reduce failed: {errors[0]}", network)
    for what, (severity, value_of) in _COMPARED.items():
        groups = grouped(peers.nodes, value_of)
        if len(groups) > 1:
            finding = _wrong(
                severity, f"the nodes differ in {what}", "Run one image on like nodes."
            )
            for value, _ in Counter(map(value_of, peers.nodes)).most_common():
                ranks = numbered("rank", [node.rank for node in groups[value]])
                finding.details.append(
                    ("has", f"{value or 'none'}: {ranks} ({groups[value][0].host})")
                )
            yield finding
