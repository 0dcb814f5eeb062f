"""Files that are no sample's own, and that samples draw at random."""

import pytest

PAIRS = """
    from pathlib import Path
    class Pairs(Dataset):
        def __len__(self):
            return {samples}
        def __getitem__(self, i):
            own = float(Path(f"own/{{i}}.txt").read_text())
            return torch.tensor([own, {partner}])
    train_loader = DataLoader(Pairs(), 2)
    for batch in train_loader:
        torch.nn.Linear(2, 1)(batch).sum().backward()
    """


def write(job, folder, count):
    for number in range(count):
        job.write(f"{folder}/{number}.txt", str(number))


def pairs(job, samples, partner, before=""):
    write(job, "own", samples)
    return job.script(before + PAIRS.format(samples=samples, partner=partner))


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_drawn_file_that_the_pass_missed_is_tried(job, is_faulty):
    write(job, "bank", 10)
    job.write("bank/9.txt", "damaged" if is_faulty else "9")
    # So that nothing is left to chance, each load takes the next file, and a pass ends too soon.
    turns = """
    import itertools
    turns = itertools.count()
    """
    partner = 'float(Path(f"bank/{next(turns) % 10}.txt").read_text())'
    result = pairs(job, 4, partner, turns).scan()
    assert result.alarms() == ["sample-error"] * is_faulty
    assert "draw at random" not in result.not_examined
    if is_faulty:
        named = {path for s in result.finding("sample-error")["samples"] for path in s["files"]}
        assert "bank/9.txt" in named


def test_a_cache_that_samples_write_is_no_draw(job):
    cached = """
    import os
    def through_a_file(i):
        path = Path(f"{os.urandom(8).hex()}.tmp")
        path.write_text("1")
        return float(path.read_text())
    """
    result = pairs(job, 8, "through_a_file(i)", cached).scan()
    assert (result.alarms(), "draw at random" in result.not_examined) == ([], False)
