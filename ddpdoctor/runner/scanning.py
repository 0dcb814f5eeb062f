"""A scan's further runs: for a script that never trains, and for datasets that need it to."""

from __future__ import annotations

from collections.abc import Sequence

from ..evidence.base import Record
from ..evidence.extremes import ScanPostponed
from ..evidence.job import Finished, Machine
from ..evidence.loaders import Loader, is_same_loader
from ..evidence.measures import Inventory
from ..evidence.scan import BadSample, FailedInUse, IdleDataset, Oddity, ScanEnded, ScanProgress
from ..evidence.splits import Fingerprinted
from ..evidence.view import Evidence
from ..protocol.plan import Plan, RunFolder, scan_of
from . import dealing, overlap
from .attempt import Attempt, Observer
from .examination import Examination
from .target import Target

_OF_A_SCAN = (Inventory, BadSample, Oddity, ScanEnded)
_FATAL = ("error", "crash", "hang", "memory", "collate")


class Scan(Examination):
    def __init__(
        self, target: Target, plan: Plan, observer: Observer, expected: Sequence[Loader] = ()
    ) -> None:
        super().__init__(target, plan, observer)
        # Those that a rehearsal saw, which the job may build only after its first step.
        self._expected = expected

    def _afterwards(self, plan: Plan, result: Attempt, folder: RunFolder) -> None:
        dealing.drop_aftermath(result)
        if result.of(Fingerprinted) and not self._observer.interrupted:
            evidence = Evidence(plan.command, "", [self._machine, *result.records])
            result.records[-1:-1] = overlap.find(evidence, folder)

    def run(self, machine: Machine) -> Evidence:
        self._machine = machine
        return super().run(machine)

    def _complete(self, last: Attempt) -> Attempt:
        """A scan that waited for the first step in vain is made before it, in another run."""
        begun = {r.loader for r in last.records if isinstance(r, (ScanProgress, ScanEnded))}
        is_owed = any(record.loader not in begun for record in last.of(ScanPostponed))
        if is_owed and self._can_retry(last):
            self._plan.scans_at_once = True
            self._keep(last)
            last = self._attempt("it did not get to a training step; scanning without the model")
        return super()._complete(last)

    def _follow_up(self, last: Attempt) -> None:
        evidence = Evidence("scan-dataset", "", [self._machine, *self._kept, *last.records])
        unset = {v.facts.key: v.facts.name for v in evidence.loaders if evidence.is_not_set_up(v)}
        awaited = [*unset.values(), *(idle.name for idle in last.of(IdleDataset))]
        met = [view.facts for view in evidence.loaders]
        awaited += [x.name for x in self._expected if not any(is_same_loader(x, y) for y in met)]
        others = [view for view in evidence.loaders if view.facts.key not in unset]
        # With such samples the scan has failed already, and the job would not get far.
        is_broken = any(b.kind in _FATAL for view in others for b in evidence.bad_samples(view))
        if not awaited or is_broken or last.crash or not self._can_retry(last):
            return
        self._plan.settled.update({scan_of(view.facts.key): "ok" for view in others})
        self._plan.settled.update({r.trial.id: r.outcome for v in others for r in v.results})
        again = self._attempt(
            f"letting the job train, to see what becomes of {awaited[0]}", awaited_datasets=awaited
        )
        if again.is_cut_off or not again.of(Finished):
            return
        new = {facts.key for facts in again.of(Loader)} - {view.facts.key for view in others}
        for records in (self._kept, last.records):
            records[:] = [r for r in records if _key_of(r) not in unset]
            records[:] = [r for r in records if not isinstance(r, IdleDataset)]
        self._kept += [r for r in again.records if _key_of(r) in new or isinstance(r, IdleDataset)]
        if again.crash is not None and again.crash.failure.place:
            self._kept.append(FailedInUse(again.crash.failure.place))


def _key_of(record: Record) -> str:
    if isinstance(record, Loader):
        return record.key
    return record.loader if isinstance(record, _OF_A_SCAN) else ""
