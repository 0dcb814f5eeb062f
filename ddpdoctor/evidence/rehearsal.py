"""Records of a rehearsal: how far the job got, and what its ranks did on the way."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .base import Frame, Record, ScriptRecord

Resource = Literal["descriptors", "memory"]
# "wrapped" is a parameter of a DDP model, and "loose" is any other.
WeightRole = Literal["wrapped", "loose", "buffer", "broadcast-buffer"]
# Why a data-parallel wrapper makes a collective by itself. Empty for one that the job calls.
Automatic = Literal["", "wrapping", "gradients", "buffers"]
# "nodes" is only in saved evidence: two ranks, as if each were alone on a node.
SidePurpose = Literal["resume", "nodes", "real-size", "forecast", "same-hashes"]
# In the place of the digest of made-up values.
UNKNOWN = -1
TRANSFERS = ("send", "recv", "isend", "irecv")


@dataclass
class WantsLauncher(ScriptRecord):
    """The script runs alone, but looked for a launcher and has code to join other ranks."""


@dataclass
class Stepped(ScriptRecord):
    """An optimizer step; or a backward pass, in a job that has no optimizer."""

    count: int
    # The learning rate of each group of parameters.
    rates: list[float] = field(default_factory=list)


@dataclass
class LoopEnded(ScriptRecord):
    """A loop that loaded batches or ran the model. `length` is its true number of turns."""

    place: Frame
    turns: int
    length: int | None
    was_cut: bool
    trained: bool
    over_epochs: bool


@dataclass
class Periodic(ScriptRecord):
    """A test such as `step % 5000 == 0`, which holds when `driver` % `every` == `residue`.

    With `every` at 0 it is one such as `step >= 5000`, which turns when `driver` is `residue`.
    Without a `driver` it will turn some time, and there is no counter to move towards that.
    """

    site: str
    place: Frame
    every: int
    loop: str
    driver: str
    residue: int


@dataclass
class Reached(ScriptRecord):
    """Such a test held for the first time, with its left side at `at`."""

    site: str
    place: Frame
    at: int
    counter: str


@dataclass
class Branches(ScriptRecord):
    """Tests by which a loop that was cut short may stop early, and whether each ever held."""

    places: list[Frame]
    taken: list[bool]


@dataclass
class Epoch(ScriptRecord):
    """A pass of the job over a loader, so far. A later record of the same pass replaces it."""

    loader: str
    number: int
    order: int
    # The way from the loader to what has `set_epoch`, such as "batch_sampler.sampler".
    epoch_sampler: str
    trained: bool
    has_collectives: bool
    # The loop that ends when the loader does, if there is one.
    loop: Frame | None
    loop_may_break: bool
    ran_model: bool = False
    # On the clock of `time`.
    began: float = 0.0


@dataclass
class Cycled(Record):
    """`itertools.cycle` holds a pass over the loader, and will repeat its batches."""

    loader: str
    place: Frame | None
    # Counts the passes that begin at that place. A later record of the same pass replaces it.
    number: int = 1
    # How many batches the loops around it will take, where that is known; or that they never end.
    turns: int | None = None
    is_endless: bool = False


@dataclass
class TrainedOn(ScriptRecord):
    """Where the batches of an early backward pass came from."""

    # The loaders that the job is drawing from.
    loaders: list[str]
    # Failing those: loaders whose pass is over, each with the number of the batch that is in use.
    stored: dict[str, int]
    # Those that only gave a batch or two before training began.
    peeked: list[str]
    # Those of whose batches it has stored only some.
    thinned_out: list[str]


@dataclass
class AveragesWeights(ScriptRecord):
    """The job lets its ranks' weights drift, and averages them from time to time."""


@dataclass
class StaleState(ScriptRecord):
    """The dataset changed after its persistent workers had got their copies."""

    loader: str
    path: str
    old: str
    new: str
    place: Frame | None


@dataclass
class Growth(ScriptRecord):
    """A loop keeps more with each turn."""

    resource: Resource
    place: Frame
    per_turn: float
    turns_seen: int
    turns: int | None
    now: int
    limit: int
    fills: list[str]


@dataclass
class Collective(ScriptRecord):
    """A rank is about to take part in it. All members must agree on `signature`."""

    group: str
    members: list[int]
    kind: str
    signature: str
    detail: str
    place: Frame | None
    elements: int = 0
    # The device that an NCCL or HCCL call runs on, and whether the rank had chosen one by then.
    device: str = ""
    has_chosen: bool = False
    handling: str = ""
    # The loops that it is in, and those that were cut since the rank's previous collective.
    loops: list[str] = field(default_factory=list)
    cut_loops: list[str] = field(default_factory=list)
    # Made by another thread or an exit handler, so a rank whose script has ended may yet answer.
    may_follow_the_end: bool = False
    automatic: Automatic = ""
    # The user's `if`s that led here, outermost first; and the model's layer that makes the call.
    conditions: list[Frame] = field(default_factory=list)
    layer: str = ""
    # Ranks with different numbers here, as on two nodes, mean different devices by one name.
    device_set: int = 0

    @property
    def is_transfer(self) -> bool:
        """From one rank to another; `members` are then the sender and the receiver."""
        return self.kind in TRANSFERS


@dataclass
class ReceivesFromAnyone(ScriptRecord):
    """From here on, it is not known which of this rank's receives answers which send."""


@dataclass
class Deadlock(ScriptRecord):
    """Every rank waits, and each for a different thing."""

    ranks: list[int]
    stacks: list[list[Frame]]


@dataclass
class Joined(ScriptRecord):
    """The job uses `join()`, which lets its ranks have different numbers of batches."""


@dataclass
class Wrapped(ScriptRecord):
    """A model was wrapped in DistributedDataParallel."""

    place: Frame | None
    batch_norms: list[str]
    # What DDP copies from rank 0 by position, in this rank's order.
    parameters: list[str] = field(default_factory=list)
    buffers: list[str] = field(default_factory=list)
    # Those that a loop over a set of strings registered, and this process's hash of one string.
    from_a_set: list[str] = field(default_factory=list)
    string_hash: int = 0


@dataclass
class Unused(ScriptRecord):
    """Parameters that DDP waits for and a backward pass left out. A later record replaces it."""

    model: int
    names: list[str]
    place: Frame | None


@dataclass
class Weights(ScriptRecord):
    """Digests after an optimizer step."""

    optimizer: int
    step: int
    names: list[str]
    roles: list[WeightRole]
    values: list[int]
    gradients: list[int]
    first_values: list[int]
    place: Frame | None
    bypassed: bool
    # A DDP model has been updated since this optimizer's first step.
    spans_updates: bool
    # Some of the tensors belong to a model that has run.
    is_of_a_model: bool = True


@dataclass
class FileUse(ScriptRecord):
    """A rank wrote a file anew, or read a checkpoint, after so many collectives of all ranks."""

    path: str
    is_write: bool
    is_checkpoint: bool
    synchronised: int
    place: Frame | None
    # By a rename, or under a file lock.
    is_atomic: bool = False
    # By a thread that works while the job trains on.
    is_in_background: bool = False

    @property
    def is_save(self) -> bool:
        return self.is_write and self.is_checkpoint


@dataclass
class DeviceChosen(ScriptRecord):
    """A rank called set_device, or first put something on this device."""

    index: int
    is_explicit: bool
    local_rank: int
    place: Frame | None
    # How many it had to choose from.
    offered: int = 0


@dataclass
class PortInUse(ScriptRecord):
    port: int
    place: Frame | None


@dataclass
class RealShares(ScriptRecord):
    """A loader as it is built at the real job's size, with each rank's number of batches."""

    key: str
    batch_size: int | None
    batches: list[int] | None
    own_batches: int | None = None


@dataclass
class SideRun(ScriptRecord):
    """A further, short run of the job."""

    purpose: SidePurpose
    records: list[Record]
