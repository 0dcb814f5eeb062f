"""Places in an imagined job, and single records in the form that the probe gives them."""

from ddpdoctor.evidence import (
    Attribution,
    Collective,
    Crash,
    Epoch,
    Failure,
    FileUse,
    Frame,
    LoopEnded,
    Node,
)

FOLDER = "/job"
MIB, GIB = 1 << 20, 1 << 30


def line(number, function="main", file="train.py"):
    """A line of the user's own code."""
    return Frame(f"{FOLDER}/{file}", number, function, user=True)


def library(file, function):
    return Frame(f"/venv/site-packages/{file}", 100, function)


DATASET_INIT = line(8, "__init__")
GETITEM = line(12, "__getitem__")
DECODING = line(14, "__getitem__")
LOADER = line(30)
MODEL = line(34)
EPOCH_LOOP = line(40)
BATCH_LOOP = line(42)
STEP = line(45)


def failure(kind="KeyError", message="'label'", *, at=DECODING, inside=None, **fields):
    """Raised at the user's line `at`, or in the library frame `inside` that it called."""
    return Failure(kind, message, [frame for frame in (at, inside) if frame], **fields)


def segfault(**fields):
    return failure("SIGSEGV", "Segmentation fault", **fields)


def stall(**fields):
    return failure("", "no progress for 30 s", **fields)


def caused_by_the_guard(text="the guard refused `aws s3 sync`"):
    return Attribution("guard", "seen", text)


def crash(error="KeyError", message="'lr'", *, at=MODEL, kind="exception", **fields):
    attribution = fields.pop("attribution", None)
    return Crash(kind, failure(error, message, at=at, attribution=attribution), **fields)


def collective(kind="all_reduce", *, size=1, at=STEP, members=(0, 1), group="0", **fields):
    """A call on a float32 tensor of `size` elements. A barrier has no tensor."""
    members = list(members)
    has_tensor = "barrier" not in kind
    action = "transfer" if kind in ("send", "recv", "isend", "irecv") else kind
    signature = f"{action} [({size}, torch.float32)]" if has_tensor else f"{action} []"
    detail = f"[{size}] float32" if has_tensor else ""
    name = f"{group} {tuple(members) if action == 'transfer' else members}"
    return Collective(name, members, kind, signature, detail, at, size * has_tensor, **fields)


def gradient_all_reduce(members=(0, 1), **fields):
    kind, members = "DDP's gradient all_reduce", list(members)
    return Collective(
        f"0 {members}", members, kind, f"{kind} ", "", STEP, 8, automatic="gradients", **fields
    )


def epoch(loader, number=1, **fields):
    """A training pass whose order is its own."""
    usual = {
        "order": 1000 + number,
        "epoch_sampler": "sampler" if "Distributed" in loader.facts.sampler else "",
        "trained": True,
        "has_collectives": loader.facts.world_size > 1,
        "loop": BATCH_LOOP,
        "loop_may_break": False,
    }
    return Epoch(loader.key, number, **usual | fields)


def epochs_ended(turns=2, length=90):
    return LoopEnded(EPOCH_LOOP, turns, length, turns < length, trained=True, over_epochs=True)


def file_use(name, *, is_write, at, synchronised=1, **fields):
    return FileUse(f"{FOLDER}/{name}", is_write, name.endswith(".pt"), synchronised, at, **fields)


def node(rank=0, **fields):
    """A sound container with two GPUs."""
    usual = {
        "host": f"node{rank}",
        "python": "3.12.3",
        "start_method": "fork",
        "open_file_limit": 65536,
        "shm_size": 8 * GIB,
        "interfaces": ["lo", "eth0"],
        "has_infiniband": False,
        "variables": {},
        "packages": {"numpy": "2.1.0"},
        "torch": "2.7.1",
        "built_for": "12.6",
        "driver": "560.35",
        "driver_supports": "12.6",
        "device_kind": "cuda",
        "devices": ["NVIDIA H100"] * 2,
        "backends": ["gloo", "nccl"],
        "nccl": "2.26.2",
    }
    return Node(rank, **usual | fields)
