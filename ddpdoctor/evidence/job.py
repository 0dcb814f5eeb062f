"""Records about the script as a whole: its processes, its end, and the guard."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field

from .base import Failure, Frame, Record, Value

FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


@dataclass
class Culprit(Value):
    """An object that cannot travel between processes."""

    path: str
    type: str
    kind: str
    error: str
    place: Frame | None = None
    owner: str = ""  # the class whose attribute holds it
    attribute: str = ""
    expression: str = ""  # the source that made it
    setup: list[str] = field(default_factory=list)  # statements that configure it afterwards
    others: int = 0  # more like it in the same container


@dataclass
class ScriptStarted(Record):
    """A process began to run a script or module under the probe."""

    name: str


@dataclass
class Participant(Record):
    """This process is a rank or holds loaders, so the runner waits for it."""

    world_size: int


@dataclass
class Launched(Record):
    """A launcher started ranks. The real job may have more than were started here."""

    ranks: int
    real_ranks_per_node: int
    real_world_size: int
    nodes: int = 1


@dataclass
class Rendezvous(Record):
    world_size: int
    joined: bool
    place: Frame | None


@dataclass
class Subgroup(Record):
    """The job split its ranks into groups or its model among them: not all is data-parallel."""


@dataclass
class Finished(Record):
    """`reason` is step, end, crash, slow-forward, endless, no-batches, built or asked."""

    reason: str
    place: Frame | None = None
    last_loader: str = ""
    is_rank: bool = False
    # Those whose latest pass had ended by then.
    spent_loaders: list[str] = field(default_factory=list)


@dataclass
class Crash(Record):
    """`kind` is exception, exit, signal, thread, arguments, stdin, target or reimport."""

    kind: str
    failure: Failure
    main: bool = True  # a script's main process or a rank, as opposed to a helper
    after_replay: bool = False
    wanted_launcher: bool = False
    # It concerns something that a shortened loop was filling.
    doubtful: bool = False
    source: str = ""
    culprits: list[Culprit] = field(default_factory=list)

    @property
    def id(self) -> str:
        return f"crash-{self.attempt}-{self.pid}"


@dataclass
class Died(Record):
    """From the parent of a process that ended badly; a negative status is a signal."""

    victim: int
    status: int
    main: bool = True


@dataclass
class DiedInShutdown(Record):
    """A training process ended well, and was then killed by this signal as Python shut down."""

    number: int


@dataclass
class Refusal(Record):
    """The guard held back a command, an upload or a tracker."""

    kind: str
    what: str
    place: Frame | None = None


@dataclass
class Gap(Record):
    """Something that was not examined. A blocking gap makes the verdict `incomplete`."""

    what: str
    why: str
    blocking: bool = False


@dataclass
class Starting(Record):
    """The script is at work, and has not come to a loader yet."""

    place: Frame | None


@dataclass
class Usage(Record):
    """The memory of all the job's processes, and the samples that have been scanned."""

    memory: int
    scanned: int


@dataclass
class JobEnded(Record):
    """`how` is exited, done, timeout, idle, stalled, diverged, memory or interrupted."""

    how: str
    status: int | None
    output: str
    diverted: list[str]


@dataclass
class Machine(Record):
    cpus: int
    cpus_source: str
    memory_limit: int
    memory_source: str
    free_memory: int
    shm_size: int | None
    shm_free: int | None
    guard: str
