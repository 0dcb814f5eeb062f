"""What a scan has counted survives being stored."""

import itertools
import json
import random

import pytest

from ddpdoctor.evidence.base import Failure
from ddpdoctor.probe.scan.results import Fault, ScanResults


@pytest.mark.parametrize("seed", range(30))
def test_results_that_are_stored_at_any_point_end_the_same(seed):
    chance = random.Random(seed)
    edges = sorted({0, 500, *chance.sample(range(500), 20)})
    ranges = list(itertools.pairwise(edges))
    chance.shuffle(ranges)

    def scan(results, parts):
        for start, stop in parts:
            results.mark_done(start, stop)
            for position in range(start, stop):
                results.shapes.add(
                    ("Tensor", "f", (2 + (position % 97 == 0),), None, ()), [position]
                )
                if position % 41 == 0:
                    results.add(Fault(position, "error", Failure("KeyError", str(position)), []))
        return results

    interrupted = scan(ScanResults(), ranges[: chance.randrange(len(ranges))])
    resumed = ScanResults()
    resumed.absorb(json.loads(json.dumps(interrupted.to_json())))
    scan(resumed, resumed.left(500))
    unbroken = scan(ScanResults(), [(0, 500)])
    assert (resumed.done(), resumed.faults) == (unbroken.done(), unbroken.faults)
    odd = [
        [o.found.positions for o in results.shapes.oddities()] for results in (resumed, unbroken)
    ]
    assert odd == [[list(range(0, 500, 97))]] * 2
