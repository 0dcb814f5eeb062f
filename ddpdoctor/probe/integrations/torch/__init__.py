"""PyTorch. Importing this package does not import torch."""

from __future__ import annotations

from typing import Any

from ...core import attribution, events, frames, import_hooks, rewriting
from ...core.integration import Integration
from ...core.patching import Patch
from ...core.process import process
from ...devices import limits
from ...introspect import descriptors, object_graph, value_types
from ...launch import launcher, lines, rendezvous
from ...lifecycle import children, stopping
from ...loaders import adapters, generators, pickling
from ...scan import cluster, selection
from ...scan.learning import FOLLOWERS
from ...shortening import library_loops
from ...training import checkpoints, collectives
from . import (
    accelerator,
    averaging,
    backends,
    c10d,
    ddp,
    errors,
    fake_group,
    functional_collectives,
    groups,
    lineage,
    loaders,
    model_splits,
    native_files,
    provenance,
    sharing,
    start_up,
    steps,
    tensors,
    torch_npu,
    torchrun,
    weights,
)
from .learning import hooks

_SAMPLERS = ("Sequential", "Random", "Distributed", "WeightedRandom")


def _seed(torch: Any) -> None:
    torch.default_generator.manual_seed(process.rank)


def _note_compiler(torch: Any) -> None:
    rewriting.add_tracer(torch.compiler.is_compiling)


INTEGRATION = Integration(
    "torch",
    "2.0 to 2.14",
    is_framework=True,
    patches={
        "guard": native_files.PATCHES,
        "script": start_up.PATCHES,
        "launch": [*fake_group.PATCHES, *groups.PATCHES, *model_splits.PATCHES],
        "devices": [*backends.PATCHES, *torch_npu.PATCHES, *sharing.PATCHES, *accelerator.PATCHES],
        "loaders": loaders.PATCHES,
        "first-step": steps.STOPPING_PATCHES,
        "seeding": [Patch("torch", "torch's seed", _seed)],
        "scan": lineage.PATCHES,
        "training": [
            *steps.COUNTING_PATCHES,
            *hooks.PATCHES,
            *c10d.PATCHES,
            *functional_collectives.PATCHES,
            *ddp.PATCHES,
            *averaging.PATCHES,
        ],
        "shortening": [*loaders.SHORTENING_PATCHES, Patch("torch", "its compiler", _note_compiler)],
    },
    tells={
        import_hooks.LARGE_PACKAGES: ["torch"],
        events.became_worker: [start_up.hurry_worker],
        attribution.EXPLAINERS: [fake_group.explain],
        frames.RELAYED_ERRORS: [errors.FROM_A_WORKER],
        value_types.ARRAYS: [tensors.Tensor()],
        object_graph.ATTRIBUTE_TABLES: ["_modules", "_parameters", "_buffers"],
        descriptors.TENSOR_FILES: ["/dev/shm/torch_"],
        limits.NEEDS_DEVICE: [errors.NEEDS_DEVICE],
        limits.BEYOND_STAND_IN: [errors.BEYOND_STAND_IN],
        limits.LACKS: [accelerator.is_missing_from_stand_in, torch_npu.is_missing_from_stand_in],
        lines.LAUNCHERS: [torchrun.LAUNCHER],
        launcher.RANK_VARIABLES: [torchrun.rank_variables],
        rendezvous.JOINING_CALLS: ["init_process_group("],
        rendezvous.VARIABLE_READERS: ["/distributed/rendezvous.py"],
        children.WORKER_FUNCTIONS: ["_worker_loop"],
        children.RANK_TARGETS: [groups.spawned_rank],
        stopping.IN_FORWARD_PASS: [steps.gradients_in_forward_pass],
        adapters.ADAPTERS: [loaders.ADAPTER],
        generators.TYPES: [tensors.Generator()],
        pickling.KINDS: [tensors.culprit_kind],
        pickling.FATAL_ON_ARRIVAL: ["torch._C.Generator"],
        pickling.PICKLED_WHOLE: ["torch.nn"],
        selection.STOCK_SAMPLERS: [f"torch.{name}Sampler" for name in _SAMPLERS],
        FOLLOWERS: [provenance.follow],
        cluster.STORES: [groups.connect_to_store],
        checkpoints.EXTENSIONS: [".pt", ".pth", ".pth.tar", ".distcp"],
        checkpoints.SERIALIZERS: ["torch/serialization.py"],
        collectives.SHARDED_MARKS: ["_fsdp_flattened", "_is_flat_param"],
        events.after_backward: [ddp.after_backward],
        events.before_step: [weights.before_step],
        events.after_step: [weights.after_step, averaging.note_parameters],
        library_loops.LEFT_ALONE: ["torch"],
        library_loops.FRAMEWORK_NAMES: ["torch"],
    },
)
