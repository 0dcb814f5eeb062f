"""Seeded property test: the walker names every planted culprit, and nothing else."""

import functools
import random
import threading

import numpy


class Holder:
    pass


def grow(chance, path, depth, planted, ancestors):
    kind = chance.choice(
        ["lock", "generator", "plain", "plain", "cycle"]
        + ["dict", "list", "object", "partial"] * depth
    )
    if kind in ("lock", "generator"):
        planted.add(path)
        return threading.Lock() if kind == "lock" else (n for n in ())
    if kind in ("plain", "cycle"):
        return chance.choice(
            ancestors if kind == "cycle" and ancestors else [1, "a", abs, numpy.ones(1)]
        )
    made = {"dict": {}, "list": [], "object": Holder(), "partial": functools.partial(abs)}[kind]
    for n in range(chance.randrange(1, 3)):
        step = {
            "dict": f"['k{n}']",
            "list": f"[{n}]",
            "object": f".k{n}",
            "partial": f".keywords['k{n}']",
        }[kind]
        child = grow(chance, path + step, depth - 1, planted, [*ancestors, made])
        if kind == "list":
            made.append(child)
        else:
            (made if kind == "dict" else vars(made) if kind == "object" else made.keywords)[
                f"k{n}"
            ] = child
    return made


def test_every_planted_culprit_is_named_once(probe):
    pickling = probe.with_integrations()["loaders.pickling"]
    total = 0
    for seed in range(300):
        planted = set()
        dataset = grow(random.Random(seed), "dataset", 4, planted, [])
        named = [culprit.path for culprit in pickling.culprits({"dataset": dataset})]
        assert sorted(named) == sorted(planted), (seed, named, planted)
        total += len(planted)
    assert total > 200
