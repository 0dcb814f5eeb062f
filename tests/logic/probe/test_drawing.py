"""Further loads for files that are drawn at random, and whose fault a single failure is."""

import os
import random
from types import SimpleNamespace

import pytest

from ddpdoctor.evidence.base import Failure
from ddpdoctor.evidence.job import NotExamined


class Pool:
    """Loads take 10 ms each, and open what `opens` says."""

    def __init__(self, probe, opens):
        self.findings, self.opens, self.loaded = probe["scan.assignment"].Findings, opens, []
        probe.process.now = lambda: len(self.loaded) / 100

    def load(self, positions):
        self.loaded += positions
        files = {str(path) for position in positions for path in self.opens(position)}
        return self.findings(positions.start, positions.stop, files=files)

    def run(self, next_task, fresh):
        while task := next_task():
            yield SimpleNamespace(task=task), ("done", self.load(task[1]))


def files_in(folder, count):
    folder.mkdir()
    paths = [folder / str(number) for number in range(count)]
    for path in paths:
        path.touch()
        os.utime(path, (0, 0))
    return paths


def further_loads(probe, opens, first_pass):
    pool, drawing = Pool(probe, opens), probe["scan.drawing"].Drawing("loader")
    drawing.note_loaded(pool.load(first_pass))
    drawing.go_on(pool, probe["scan.results"].ScanResults(), lambda: True)
    return pool.loaded[len(first_pass) :]


def test_a_share_of_a_dataset_that_draws_nothing_costs_few_loads_and_leaves_no_gap(probe, tmp_path):
    own = files_in(tmp_path / "own", 200)
    again = further_loads(probe, lambda position: [own[position]], range(100, 200))
    assert 32 <= len(again) < 36 and min(again) >= 100
    assert probe.records(NotExamined) == []


def test_samples_that_open_no_file_are_not_loaded_again(probe):
    assert further_loads(probe, lambda position: [], range(100)) == []


@pytest.mark.parametrize(("size", "is_left"), [(50, False), (3000, True)])
def test_a_bank_is_drawn_to_its_end_or_else_listed(probe, tmp_path, size, is_left):
    bank, choices, drawn = files_in(tmp_path / "bank", size), random.Random(1), set()

    def opens(position):
        drawn.add(path := choices.choice(bank))
        return [path]

    further_loads(probe, opens, range(50))
    assert (len(drawn) < size) == is_left
    told = [f"scan {tmp_path}/bank as a folder" in gap.why for gap in probe.records(NotExamined)]
    assert told == [True] * is_left


def test_one_failure_makes_the_drawn_file_a_suspect_and_clears_the_samples_own(probe):
    fault = probe["scan.results"].Fault(3, "error", Failure("OSError", ""), ["a/3", "b/7"])

    def alone(positions):
        return [(position, [], [f"a/{position}", "b/1"]) for position in positions]

    verdict = probe["scan.blame"].find(alone, [fault])
    assert (verdict.culprits, verdict.suspects) == ({}, {(3, "error"): ["b/7"]})
