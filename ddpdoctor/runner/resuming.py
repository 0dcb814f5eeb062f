"""Run a rehearsed job again on the checkpoint that it wrote, in the way that it resumes."""

from __future__ import annotations

import os
import shlex
from dataclasses import replace
from typing import NamedTuple

from ..evidence.collective_matcher import CollectiveMatcher
from ..evidence.full_size import TooLarge
from ..evidence.job import PeersMadeUp
from ..evidence.loaders import TrialEnded
from ..evidence.rehearsal import FileUse, SideRun, Stepped
from ..evidence.resuming import CHECKPOINT, Contents, ResumedWith, ResumeOption, first_read
from ..paths import shown
from ..protocol.plan import Plan, RunFolder
from . import checkpoints, made_up_values
from .attempt import Attempt, Observer
from .examination import Examination
from .kept_files import KeptFiles
from .target import Target

_MOST_OPTIONS, _MOST_OTHER_FILES = 3, 2
# A file that is smaller than this share of the largest lacks something, such as the optimizer.
_NEARLY_AS_LARGE = 0.9


class Way(NamedTuple):
    """The user's arguments, or an option that was found; with neither, the job is just run."""

    arguments: list[str]
    option: ResumeOption | None = None

    @property
    def words(self) -> list[str]:
        return self.option.words if self.option else self.arguments

    @property
    def takes_path(self) -> bool:
        return any(CHECKPOINT in word for word in self.words)

    def with_path(self, path: str) -> Way:
        words = [word.replace(CHECKPOINT, path) for word in self.words]
        if self.option is None:
            return Way(words)
        call = self.option.call.replace(CHECKPOINT, repr(path))
        return Way([], replace(self.option, words=words, call=call))


def ways_to_try(options: list[ResumeOption]) -> list[Way]:
    """The script's own options come before a call that it does not make itself."""
    distinct = {(each.script, *each.words, each.call): each for each in options}.values()
    own = [Way([], each) for each in distinct if not (each.call or each.is_guess)][:_MOST_OPTIONS]
    guesses = [Way([], each) for each in distinct if each.is_guess][:1]
    calls = [Way([], each) for each in distinct if each.call][:1]
    is_set = any(each.is_set for each in distinct)
    # A call is changed only where the script leaves it open, so that run is a plain one as well.
    return [Way([])] * is_set + own + (calls or [Way([])] * (not is_set) + guesses)


def with_optimizer(saves: list[FileUse], contents: list[Contents]) -> list[FileUse]:
    """What went to a path that is gone, or to memory, belongs to the file that came next."""
    kept = {use.path for use in saves}

    def holds_one(use: FileUse) -> bool:
        own = (each for each in contents if each.path == use.path or each.path not in kept)
        earlier = [each for each in own if each.pid == use.pid and each.time < use.time]
        return any(each.has_optimizer for each in earlier[-1:])

    return [use for use in saves if holds_one(use)]


def paths_to_try(
    saves: list[FileUse], full: list[FileUse], sizes: dict[str, int], step_times: list[float]
) -> list[str]:
    """The latest whole checkpoint and its folder, that first if it has parts; then other kinds."""
    largest = max(sizes[use.path] for use in full or saves)
    whole = [use for use in full or saves if sizes[use.path] >= _NEARLY_AS_LARGE * largest]
    since = max((time for time in step_times if time < whole[-1].time), default=0.0)
    best = next(use for use in whole if use.time > since)
    path, folder = best.path, os.path.dirname(best.path)
    beside = {use.path for use in saves if use.time > since and os.path.dirname(use.path) == folder}
    has_parts = len(beside) > 2 and any(sizes[each] < _NEARLY_AS_LARGE * largest for each in beside)
    # Bare weights that load would hide that the whole checkpoint does not.
    rest = [use for use in saves if use.place != best.place and (use in full or not full)]
    others = {str(use.place): use.path for use in rest}.values()
    ranked = sorted(set(others) - {path}, key=lambda each: (-sizes[each], each))
    return ([folder, path] if has_parts else [path, folder]) + ranked[:_MOST_OTHER_FILES]


def _checkpoints_among(files: KeptFiles, result: Attempt) -> list[str]:
    if not files.saves:
        return []
    sizes = {use.path: files.size_of(use.path) for use in files.saves}
    full = with_optimizer(files.saves, result.of(Contents))
    paths = paths_to_try(files.saves, full, sizes, [step.time for step in result.of(Stepped)])
    return [path for path in paths if path != os.getcwd()]  # the project is no checkpoint


class Resuming(Examination):
    def __init__(self, target: Target, plan: Plan, observer: Observer, resume: list[str]) -> None:
        super().__init__(target, plan, observer)
        self._resume_arguments = resume

    def _afterwards(self, first: Plan, result: Attempt, folder: RunFolder) -> None:
        if result.is_to_restart_shape_only:
            return
        result.records += checkpoints.kept_by(result, folder)
        saves = [use for use in result.of(FileUse) if use.is_save]
        has_agreed = CollectiveMatcher(result.records).divergence is None
        if not (result.is_whole and saves and has_agreed) or result.of(PeersMadeUp):
            return
        # A save that goes on beside the training may have been half done.
        midway = None if any(use.is_in_background for use in saves) else result.midway
        final = KeptFiles.left_in(folder, result.records)
        files = midway if midway and midway.saves else final
        plan = replace(self._plan, side_run="resume")
        plan.settled = {**plan.settled, **{r.trial.id: r.outcome for r in result.of(TrialEnded)}}
        plan.devices, plan.needs_stand_in = first.devices, first.needs_stand_in
        plan.shows_kernels, plan.max_batch = first.shows_kernels, first.max_batch
        plan.steps, plan.epochs, plan.patient = first.steps, first.epochs, first.patient
        plan.shape_only = bool(first.shape_only or result.of(TooLarge))
        plan.idle_timeout = min(plan.idle_timeout, result.seconds + plan.busy_timeout)
        resumed = self._try_each_way(plan, result, files)
        if files is not final and self._wants_a_later_file(resumed, files, final):
            resumed = self._try_each_way(plan, result, final)
        if self._resume_arguments:
            self._reject_wrong_use(resumed)
        result.records.append(SideRun("resume", resumed.records))

    def _wants_a_later_file(self, resumed: Attempt, midway: KeptFiles, final: KeptFiles) -> bool:
        early, late = ({use.path for use in files.saves} for files in (midway, final))
        is_missed = first_read(resumed.records, late - early) is not None
        is_in_vain = bool(self._resume_arguments) and not first_read(resumed.records, early)
        return bool(late - early) and (is_missed or is_in_vain) and not resumed.is_cut_off

    def _try_each_way(self, plan: Plan, result: Attempt, files: KeptFiles) -> Attempt:
        """Up to the first in which it reads a checkpoint."""
        given, paths = self._resume_arguments, _checkpoints_among(files, result)
        written = {*result.end.diverted, *(use.path for use in files.saves)}
        ways = [Way(given)] if given else ways_to_try(result.of(ResumeOption))
        for way in [each for each in ways if paths or not each.takes_path] or [Way([])]:
            tried: list[Attempt] = []
            for path in paths if way.takes_path else [""]:
                if len(tried) > 1 and not any(each.crash for each in tried):
                    break  # it heeds neither a file nor a folder
                tried.append(resumed := self._resume(plan, way, path, files))
                has_read = first_read(resumed.records, written) is not None
                if resumed.is_cut_off or (has_read and not resumed.crash):
                    return resumed
            if failed := [each for each in tried if first_read(each.records, written)]:
                return failed[0]
        return tried[0]

    def _resume(self, plan: Plan, way: Way, path: str, files: KeptFiles) -> Attempt:
        used, named = way.with_path(path), way.with_path(path and shown(path))
        text = (named.option and named.option.call) or shlex.join(named.words)
        self._observer.on_retry(
            "running it again on the checkpoint that it wrote" + (text and f", with {text}")
        )
        target = replace(self._target, arguments=[*self._target.arguments, *used.arguments])
        plan = replace(plan, resume_option=used.option, resumes_midway=files.kept_at is not None)
        resumed = self._side_attempt(plan, target, files)
        made_up_values.attribute(resumed, resumed)
        said = ResumedWith(text, "given", files.kept_at, way.takes_path)
        if applied := next(iter(resumed.of(ResumeOption)), None):
            is_ours = applied.call and not applied.is_passed
            said.how = "call" if is_ours else "guess" if applied.is_guess else "option"
        elif not used.arguments:
            said.text, said.how = "", "plain"
        resumed.records.append(said)
        return resumed
