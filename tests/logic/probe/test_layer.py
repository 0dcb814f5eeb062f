"""The scratch layer behaves like a file system, and leaves the real one as it was."""

import os
import random
import shutil
from pathlib import Path

import pytest

from ddpdoctor.probe.guard.layer import Layer

BEFORE = {"a": "1", "d/a": "2", "d/b": "3", "d/d/a": "4"}


def contents(root):
    return {str(p.relative_to(root)): p.is_file() and p.read_text() for p in Path(root).rglob("*")}


@pytest.fixture
def real(tmp_path):
    for name, text in BEFORE.items():
        (tmp_path / "real" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "real" / name).write_text(text)
    return str(tmp_path.resolve() / "real")


@pytest.fixture
def new_layer(tmp_path):
    """Each is the view of one process."""
    (tmp_path / "layer").mkdir()
    return lambda writable=(), caches=(): Layer(
        str(tmp_path / "layer"), str(tmp_path / "journal"), list(writable), list(caches)
    )


def as_seen(layer, root, inner=""):
    layer.is_empty()
    found = {}
    for name in layer.names_in(os.path.join(root, inner).rstrip("/")):
        path = os.path.join(inner, name)
        located = Path(layer.locate(os.path.join(root, path)))
        found[path] = located.is_file() and located.read_text()
        found.update(as_seen(layer, root, path) if located.is_dir() else {})
    return found


def append(path, text, mode="a"):
    with open(path, mode) as file:
        file.write(text)


def succeeds(call, *arguments):
    try:
        call(*arguments)
    except OSError:
        return False
    return True


@pytest.mark.parametrize("seed", range(60))
def test_random_changes_go_as_they_would_on_a_copy(real, new_layer, tmp_path, seed):
    chance, copy = random.Random(seed), str(shutil.copytree(real, tmp_path / "copy"))
    before, layers = contents(real), [new_layer(), new_layer()]
    # For each change: on the copy, and in a layer.
    changes = [
        (lambda a, b: append(a, "x"), lambda on, a, b: append(on.for_writing(a, True), "x")),
        (
            lambda a, b: append(a, "y", "w"),
            lambda on, a, b: append(on.for_writing(a, False), "y", "w"),
        ),
        (lambda a, b: os.mkdir(a), lambda on, a, b: on.make_folder(a, 0o777)),
        (lambda a, b: os.unlink(a), lambda on, a, b: on.remove(a, folder=False)),
        (lambda a, b: os.rmdir(a), lambda on, a, b: on.remove(a, folder=True)),
        (os.rename, lambda on, a, b: on.rename(a, b)),
    ]
    for _ in range(40):
        names = ["/".join(chance.choices("abdd", k=chance.randint(1, 3))) for _ in range(2)]
        (really, diverted), layer = chance.choice(changes), chance.choice(layers)
        layer.is_empty()
        expected = succeeds(really, *(f"{copy}/{name}" for name in names))
        assert succeeds(diverted, layer, *(f"{real}/{name}" for name in names)) == expected, names
    assert [as_seen(layer, real) for layer in layers] == [contents(copy)] * 2
    assert contents(real) == before


def test_links_in_the_layer_are_followed_and_a_circle_is_an_error(real, new_layer):
    layer = new_layer()
    os.symlink("d/d", layer.for_creating(f"{real}/latest"))
    os.symlink("circle", layer.for_creating(f"{real}/circle"))
    assert layer.resolve(f"{real}/latest/a") == f"{real}/d/d/a"
    with pytest.raises(OSError, match="symbolic links"):
        layer.resolve(f"{real}/circle")


def test_what_passes_through(real, new_layer):
    layer = new_layer(writable=[f"{real}/d"])
    paths = [f"{real}/d/a", "/dev/null", f"{real}/dd", f"{real}/a", "/dev/shm/data"]
    assert [layer.passes_through(path) for path in paths] == [True, True, False, False, False]


def test_a_cache_admits_only_what_is_new(real, new_layer):
    layer, other = new_layer(caches=[f"{real}/d"]), new_layer(caches=[f"{real}/d"])
    assert not layer.admits(f"{real}/d/a") and not layer.admits(f"{real}/new")
    assert layer.admits(f"{real}/d/new")
    other.is_empty()
    assert other.passes_through(f"{real}/d/new/part")
    layer.remove(f"{real}/d/b", folder=False)
    assert not layer.admits(f"{real}/d/b")
