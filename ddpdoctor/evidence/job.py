"""Records about the script as a whole: its processes, its end, and the guard."""

from __future__ import annotations

import signal
from dataclasses import dataclass, field
from typing import Literal

from .base import Cause, Failure, Frame, Record, ScriptRecord, Value

FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)

CulpritKind = Literal[
    "lambda", "local-function", "local-class", "under-guard", "ctypes-library", "ctypes-pointer",
    "hdf5", "lmdb", "database", "lock", "process-lock", "pool", "file", "socket", "generator",
    "dict-view", "module", "torch-generator", "graph-tensor", "other",
]  # fmt: skip
FinishReason = Literal[
    "step", "end", "crash", "slow-forward", "endless", "no-batches", "built", "asked"
]
CrashKind = Literal[
    "exception", "exit", "signal", "thread", "arguments", "launcher-argument", "stdin", "target",
    "reimport",
]  # fmt: skip
RefusalKind = Literal[
    "scheduler", "installer", "upload", "tracker", "git write", "system command", "file command",
    "connection",
]  # fmt: skip
Ending = Literal[
    "exited", "done", "timeout", "idle", "stalled", "diverged", "memory", "interrupted", "not-run"
]


@dataclass
class Culprit(Value):
    """An object that cannot travel between processes."""

    path: str
    type: str
    kind: CulpritKind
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
    # False where the launch line leaves the number of ranks to the machine, or is ours.
    is_size_known: bool = True
    # The launcher is ours, so it can start a rank as one of the real number.
    can_take_real_size: bool = False

    @property
    def is_shrunk(self) -> bool:
        return self.can_take_real_size and self.real_world_size > self.ranks


@dataclass
class PeersMadeUp(Record):
    """This rank joined a process group of this size that answers for the other ranks."""

    world_size: int


@dataclass
class AnswerMadeUp(ScriptRecord):
    """From this call on, the rank may hold values that the real ranks would not have sent."""

    kind: str
    place: Frame | None


@dataclass
class StageReleased(ScriptRecord):
    """A stopped program of a shell script was let exit, so that the script could go on."""


@dataclass
class Rendezvous(Record):
    world_size: int
    joined: bool
    place: Frame | None


@dataclass
class Subgroup(Record):
    """The job split its ranks into groups or its model among them: not all is data-parallel."""


@dataclass
class Finished(ScriptRecord):
    """A process has examined its loaders, and runs no more of the script."""

    reason: FinishReason
    place: Frame | None = None
    last_loader: str = ""
    is_rank: bool = False
    # The loaders whose latest pass had ended by then.
    spent_loaders: list[str] = field(default_factory=list)


@dataclass
class Crash(ScriptRecord):
    """The script, or one of its threads or helper processes, failed."""

    kind: CrashKind
    failure: Failure
    main: bool = True  # a script's main process or a rank, as opposed to a helper
    # Our changes to the job that may have caused it. The runner tries again without them.
    suspects: list[Cause] = field(default_factory=list)
    source: str = ""
    culprits: list[Culprit] = field(default_factory=list)
    # What a parser has against the arguments.
    complaint: str = ""
    # The absolute path of the file that was not found, if that is the error.
    missing: str = ""

    @property
    def id(self) -> str:
        return f"crash-{self.attempt}-{self.pid}"

    def may_come_from(self, cause: Cause) -> bool:
        """Whether that is suspected, and the crash has not been attributed yet."""
        return cause in self.suspects and self.failure.attribution is None


@dataclass
class OnlyWhenImported(Record):
    """A spawned process failed at this line, which is in the other branch of the main guard."""

    place: Frame


@dataclass
class Died(Record):
    """From the parent of a process that ended badly; a negative status is a signal."""

    victim: int
    status: int
    main: bool = True


@dataclass
class DiedInShutdown(ScriptRecord):
    """A training process ended well, and was then killed by this signal as Python shut down."""

    number: int


@dataclass
class Refusal(Record):
    """The guard held back a command, an upload or a tracker."""

    kind: RefusalKind
    what: str
    place: Frame | None = None
    tracker: str = ""  # the package, where it is one
    # The job reads the command's output or the request's answer, and did not get the real one.
    is_awaited: bool = False
    # What else the job may have to do without.
    withheld: Literal["packages", "files", ""] = ""
    # The files and folders that it might have written.
    destinations: list[str] = field(default_factory=list)


@dataclass
class NotExamined(ScriptRecord):
    """Something that was not examined. A blocking gap makes the verdict `incomplete`."""

    what: str
    why: str
    blocking: bool = False
    # It is left to the other shards of a scan, so merging their reports settles it.
    in_other_shards: bool = False
    # It is left to a scan, so `all` settles it.
    is_for_scan: bool = False


@dataclass
class PatchResult(Value):
    name: str
    outcome: Literal["applied", "missing", "failed"]
    error: str = ""
    # What cannot be examined without this patch; empty where the run is sound without it.
    needed_for: str = ""


@dataclass
class Patched(Record):
    """The probe patched a module as the job imported it. `library` is empty for Python's own."""

    library: str
    version: str
    tried_versions: str
    results: list[PatchResult]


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
class JobEnded(ScriptRecord):
    """The last record of an attempt, with the end of its output and the paths that it wrote."""

    how: Ending
    status: int | None = None
    output: str = ""
    diverted: list[str] = field(default_factory=list)
    # The places that were really written.
    written: list[str] = field(default_factory=list)
    # The script's line, where the runner gave up waiting for it.
    place: Frame | None = None

    @property
    def is_orderly(self) -> bool:
        """It exited, or got as far as the command lets it. It may have crashed on the way."""
        return self.how in ("exited", "done")


@dataclass
class Part(Record):
    """One of the commands that `all` ran. Checks get each part's records by themselves."""

    command: str
    records: list[Record]
    seconds: float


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
