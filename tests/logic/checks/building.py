"""Build the evidence of a run by hand. It starts healthy, and a test adds what went wrong.

run = Run()
run.loader(workers=2).fails(segfault(), outcome="crash", where=forked)
report = run.diagnose()
"""

import copy
import functools
import itertools
import zlib
from dataclasses import dataclass, replace

from ddpdoctor import diagnosis, origin
from ddpdoctor.evidence import (
    BadSample,
    BatchLoaded,
    Crash,
    Drawn,
    Evidence,
    Fingerprint,
    Finished,
    Inspected,
    Inventory,
    JobEnded,
    Launched,
    Loader,
    Machine,
    Sample,
    ScanEnded,
    Seen,
    SideRun,
    Stepped,
    Trial,
    TrialEnded,
)
from ddpdoctor.evidence.job import ScriptStarted
from ddpdoctor.evidence.loaders import LoaderBuilt, LoaderTaken

from .records import FOLDER, GETITEM, GIB, LOADER, STEP

LAUNCHER_PID, FIRST_RANK_PID = 99, 100
START_METHODS = ("fork", "spawn", "forkserver")
# The samples that a loader has, unless a test gives it a length.
SAMPLES = 64

installed_checks = functools.cache(diagnosis.load_checks)


# The cells of a matrix, for the `where` arguments below.
def everywhere(trial):
    return True


def forked(trial):
    return trial.method == "fork"


def spawned(trial):
    return trial.method in ("spawn", "forkserver")


def with_workers(trial):
    return trial.workers > 0


def without_workers(trial):
    return trial.workers == 0


def digest(*content):
    return zlib.crc32(repr(content).encode())


@dataclass
class BatchAt:
    """Which batch is meant: the `number`th of this worker, which is -1 for the main process."""

    trial: Trial
    worker: int
    number: int
    indexes: list


class Run:
    """One run of a ddpdoctor command. Further arguments are fields of `Machine`."""

    def __init__(self, command="check", *, ranks=1, real_ranks=None, nodes=1, **machine):
        self.command, self.ranks = command, ranks
        self.loaders = []
        # The source that a finding may quote, by "file:line".
        self.lines = {}
        self.end = JobEnded("exited" if command == "rehearse" else "done", 0, "", [])
        # What each rank says last, unless the script crashes. None if they never get that far.
        self.finish = Finished("step", STEP) if command == "check" else Finished("end")
        self._clock = itertools.count(1)
        roomy = Machine(
            64,
            "this machine",
            64 * GIB,
            "this machine",
            60 * GIB,
            8 * GIB,
            8 * GIB,
            "scratch layer",
        )
        self._records = [replace(roomy, **machine)]
        if command in ("env", "attach"):
            self.finish = None
            return
        if ranks > 1:
            real = real_ranks or ranks
            self.add(Launched(ranks, real // nodes, real, nodes), pid=LAUNCHER_PID)
        self.add_on_every_rank(ScriptStarted("train.py"))

    def add(self, *records, rank=0, pid=None, attempt=1):
        """Each comes later than all that were added before it."""
        self._records += [self._stamped(record, rank, pid, attempt) for record in records]
        return self

    def add_on_every_rank(self, *records):
        for record, rank in itertools.product(records, range(self.ranks)):
            self.add(record, rank=rank)
        return self

    def add_side_run(self, purpose, *records_of_each_rank):
        records = [
            self._stamped(record, rank)
            for rank, own in enumerate(records_of_each_rank)
            for record in own
        ]
        return self.add(SideRun(purpose, records))

    def trains(self, steps=4):
        return self.add_on_every_rank(*(Stepped(count + 1) for count in range(steps)))

    def loader(self, name="train_loader", **facts):
        """Add a loader that works. See `BuiltLoader` for the arguments."""
        self.loaders.append(BuiltLoader(self, f"key{len(self.loaders)}", name, **facts))
        return self.loaders[-1]

    def evidence(self):
        records = list(self._records)
        for loader, rank in itertools.product(self.loaders, range(self.ranks)):
            records += [self._stamped(record, rank) for record in loader.records(rank)]
        has_crashed = any(isinstance(record, Crash) and record.main for record in records)
        if self.finish and not has_crashed:
            first = self.loaders[0].key if self.loaders else ""
            last_loader = self.finish.last_loader or first
            finish = replace(self.finish, last_loader=last_loader, is_rank=self.ranks > 1)
            records += [self._stamped(finish, rank) for rank in range(self.ranks)]
        return Evidence(self.command, "train.py", [*records, self.end])

    def diagnose(self, checks=None, **policy):
        """With every installed check, unless `checks` are given. No file is read."""
        with origin.replaying(origin.Origin(FOLDER, self.lines)):
            return diagnosis.diagnose(
                self.evidence(), checks or installed_checks(), diagnosis.Policy(**policy)
            )

    def _stamped(self, record, rank, pid=None, attempt=1):
        record = copy.copy(record)
        record.rank, record.pid = rank, pid or FIRST_RANK_PID + rank
        record.attempt, record.time = attempt, float(next(self._clock))
        return record


class BuiltLoader:
    """A loader on every rank of a run. Further arguments are fields of `Loader`.

    Its records are attributes that a test may change: `inventory`, `scan`, and for each rank
    `ranks`, `drawn` and `inspected`. `methods` is what --start-methods would choose.
    """

    def __init__(self, run, key, name, methods=START_METHODS, **facts):
        self.key, self._is_scanned = key, run.command == "scan-dataset"
        usual = {
            "place": LOADER,
            "dataset": "Photos",
            "dataset_place": GETITEM,
            "length": None if facts.get("stream") else SAMPLES,
            "stream": False,
            "batch_size": 4,
            "drop_last": False,
            "workers": 2,
            "method": "fork",
            "method_source": "default",
            "prefetch": 2,
            "persistent": False,
            "pin_memory": False,
            "sampler": "DistributedSampler" if run.ranks > 1 else "RandomSampler",
            "shuffled": not facts.get("stream"),
            "collate": "default_collate",
            "default_collate": True,
            "init_place": None,
            "world_size": run.ranks,
            "without_grad": False,
            "assumed": False,
            "iterated": True,
        }
        self.facts = facts = Loader(key, name, **usual | facts)
        if not facts.stream and facts.epoch_batches is None:
            facts.epoch_batches = -(-facts.length // (run.ranks * (facts.batch_size or 1)))
        ranks = range(run.ranks)
        self.ranks = [replace(facts, trials=self._plan(rank, methods)) for rank in ranks]
        self.inventory = Inventory(key, [], open_file_limit=1024, open_files=12)
        self.scan = ScanEnded(key, facts.length or 0, facts.length, 1.0, 2)
        self.drawn = [Drawn(key, self._share_of(rank), True, False) for rank in ranks]
        self.inspected = [self._inspection(rank) for rank in ranks]
        self._results = {
            trial.id: TrialEnded(trial, "ok", exhausted=True) for trial in self.cells()
        }
        self._indexes_of = self._fair_share
        self._seen = lambda at, index: Seen(index, [digest(index)], None, [])
        self._batch_fields = {}
        self._further = [[] for _ in ranks]

    def cells(self, where=everywhere):
        return [trial for facts in self.ranks for trial in facts.trials if where(trial)]

    def ends(self, where=everywhere, **fields):
        """Change fields of these cells' `TrialEnded`."""
        for trial in self.cells(where):
            self._results[trial.id] = replace(self._results[trial.id], **fields)
        return self

    def fails(self, failure, where=everywhere, *, outcome="error", stage="sample", **fields):
        """These cells fail before their first batch."""
        fields = {"outcome": outcome, "stage": stage, "exhausted": False, **fields}
        return self.ends(where, failure=failure, **fields)

    def never_runs(self, where):
        for trial in self.cells(where):
            del self._results[trial.id]
        return self

    def runs_next_epoch(self):
        """The probe does this for a loader that draws random numbers."""
        for own in self.cells(lambda trial: trial.as_configured):
            trial = replace(own, purpose="next-epoch", as_configured=False)
            self._results[trial.id] = TrialEnded(trial, "ok", exhausted=True)
        return self

    def delivers(self, indexes_of):
        """`indexes_of(trial, worker)` gives the samples that each worker loads."""
        self._indexes_of = indexes_of
        return self

    def samples_look(self, seen):
        """`seen(batch_at, index)` gives the `Seen` of each sample."""
        self._seen = seen
        return self

    def batches_have(self, **fields):
        """Fields of every `BatchLoaded`: each a value, or a function of `BatchAt`."""
        self._batch_fields |= fields
        return self

    def records_in(self, where, record_of):
        """`record_of(trial)` is made during each of these cells."""
        for trial in self.cells(where):
            self._further[trial.rank].append(record_of(trial))
        return self

    def has_bad_samples(self, kind, failure, indexes, *, drawn=True, **fields):
        """Each sample is read from a file that is named after it."""
        for index in indexes:
            sample = Sample(index, [f"{FOLDER}/images/{index}.jpg"], drawn=drawn)
            self._further[0].append(BadSample(self.key, kind, sample, failure, **fields))
        return self

    def records(self, rank):
        facts = self.ranks[rank]
        yield from (LoaderBuilt(self.key, facts.name, facts.place), LoaderTaken(self.key), facts)
        yield from self._further[rank]
        if self._is_scanned:
            yield ScanEnded(self.key, 0, 0, 0.0, 0, same_as=facts.name) if rank else self.scan
            return
        yield self.inventory
        results = [result for result in self._results.values() if result.trial.rank == rank]
        for result in results:
            batches = list(self._batches(result.trial)) if result.outcome == "ok" else []
            yield from batches
            yield replace(result, batches=len(batches))
        if not facts.stream:
            yield from self.drawn[rank : rank + 1] if len(self.ranks) > 1 else ()
            if any(result.outcome == "ok" for result in results):
                yield self.inspected[rank]

    def _plan(self, rank, methods):
        """The first rank runs the whole matrix, and the others only the job's own cell."""
        if self._is_scanned:
            return []
        own = (self.facts.method if self.facts.workers else None, self.facts.workers)
        counts = sorted({1, max(self.facts.workers, 2)})
        cells = [*itertools.product(methods, counts), (None, 0)] if rank == 0 else [own]
        cells.sort(key=lambda cell: cell != own)
        return [Trial(self.key, rank, *cell, as_configured=cell == own) for cell in cells]

    def _inspection(self, rank):
        trial = Trial(self.key, rank, "fork", 1, "inspect")
        fingerprints = [Fingerprint(index, [digest(index)], []) for index in range(6)]
        return Inspected(trial.id, self.key, self.facts.length or 0, fingerprints)

    def _share_of(self, rank):
        """A trial loads only the first samples of a long dataset."""
        length = SAMPLES if self.facts.length is None else min(self.facts.length, 4 * SAMPLES)
        return list(range(rank, length, self.facts.world_size))

    def _fair_share(self, trial, worker):
        indexes, workers = self._share_of(trial.rank), max(trial.workers, 1)
        if self.facts.stream:
            return indexes[worker::workers]
        return [index for batch in self._batched(indexes)[worker::workers] for index in batch]

    def _batched(self, indexes):
        size = self.facts.batch_size or 1
        batches = [list(indexes[start : start + size]) for start in range(0, len(indexes), size)]
        return [batch for batch in batches if len(batch) == size or not self.facts.drop_last]

    def _batches(self, trial):
        for worker in range(trial.workers) or [-1]:
            share = self._indexes_of(trial, max(worker, 0))
            for number, indexes in enumerate(self._batched(share)):
                at = BatchAt(trial, worker, number, indexes)
                fields = {
                    "samples": [self._seen(at, index) for index in indexes],
                    "load_seconds": 0.002,
                    "collate_seconds": 0.0001,
                    "tensor_bytes": 4096,
                    "tensors": 2,
                    "open_files": 20,
                    "cpu_seconds": 0.002,
                    "draws": [],
                }
                for name, value in self._batch_fields.items():
                    fields[name] = value(at) if callable(value) else value
                yield BatchLoaded(trial.id, worker, len(indexes), **fields)
