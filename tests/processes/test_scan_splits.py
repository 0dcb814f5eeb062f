"""What the training and the validation data share, and files that several samples share."""

import io

import numpy as np
import pytest
from PIL import Image

from ..support import indexes_of

PHOTOS = """
    from pathlib import Path
    from PIL import Image
    class Photos(Dataset):
        def __init__(self, root, noise=0):
            self.paths, self.noise = sorted(Path(root).glob("*/*.png")), noise
            self.names = sorted({path.parent.name for path in self.paths})
        def __len__(self):
            return len(self.paths)
        def __getitem__(self, i):
            pixels = torch.tensor(np.array(Image.open(self.paths[i]))) + self.noise * torch.rand(1)
            return pixels, self.names.index(self.paths[i].parent.name)
    """
STEP = """
    model = torch.nn.Linear(1, 1)
    for batch in train_loader:
        model(batch[0].float().mean()[None]).backward()
    """


def photo(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (24, 24, 3), dtype="u1")
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize("is_faulty", [True, False])
def test_a_copied_file_and_a_missing_class_folder(job, is_faulty):
    for number, name in enumerate(["cat", "dog", "fox"] * 10):
        job.write(f"train/{name}/{number:02}.png", photo(number))
        if number < 9 and not (is_faulty and name == "dog"):
            job.write(f"val/{name}/{number}.png", photo(100 + number))
    job.write("val/cat/copy.png", photo(3 if is_faulty else 200))
    loaders = """
    train_loader = DataLoader(Photos("train", noise=1), 4, shuffle=True)
    val_loader = DataLoader(Photos("val"), 4)
    """
    result = job.script(PHOTOS + loaders + STEP).scan("--evidence", job.root / "evidence.json")
    assert job.run("report", job.root / "evidence.json").alarms() == result.alarms()
    if not is_faulty:
        result.assert_passes()
        assert result.findings() == []
        return
    assert result.alarms() == ["classes-differ", "split-overlap"]
    assert result.finding("classes-differ")["evidence"]["classes"] == {"fox": [2, 1]}
    (sample,) = result.finding("split-overlap")["samples"]
    assert sample["files"] == ["val/cat/copy.png"]
    assert "train/cat/03.png" in result.stdout


def test_rows_that_are_shared_are_told_from_rows_that_are_equal_by_chance(job):
    loaders = """
    rows = torch.randn(6000, 4)
    train_loader = DataLoader(TensorDataset(rows[:5000], torch.arange(5000)), 8, shuffle=True)
    val_loader = DataLoader(TensorDataset(rows[4900:].clone(), torch.arange(1100)), 8)
    test_loader = DataLoader(TensorDataset(rows[5000:]), 8)
    """
    finding = job.script(loaders + STEP).scan().finding("split-overlap")
    assert (finding["severity"], indexes_of(finding)) == ("warning", list(range(100)))
    loaders = """
    train_loader = DataLoader(TensorDataset(torch.randint(0, 10, (5000, 5))), 8, shuffle=True)
    val_loader = DataLoader(TensorDataset(torch.randint(0, 10, (1000, 5))), 8)
    """
    assert job.script(loaders + STEP).scan().finding("split-overlap")["severity"] == "note"


def test_a_file_that_mosaics_draw_is_named_once(job):
    for number in range(40):
        job.write(f"tiles/all/{number:02}.png", photo(number)[: 500 if number in (7, 30) else None])
    mosaics = """
    import random
    class Mosaics(Photos):
        def __getitem__(self, i):
            picks = [i, *random.choices(range(len(self)), k=3)]
            random.shuffle(picks)
            opened = [Image.open(self.paths[n]) for n in picks]
            first = np.array(opened[0])
            return [np.concatenate([first, *map(np.array, opened[1:])])]
    train_loader = DataLoader(Mosaics("tiles"), 2)
    """
    result = job.script(PHOTOS + mosaics + STEP).scan()
    finding = result.finding("sample-error")
    named = [(sample["index"], sample["files"]) for sample in finding["samples"]]
    assert named == [(7, ["tiles/all/07.png"]), (30, ["tiles/all/30.png"])]
    assert result.alarms() == ["sample-error"] and "Subset" not in result.stdout


def test_damage_that_load_truncated_images_hides_is_a_warning_however_common(job):
    for number in range(30):
        job.write(f"data/all/{number:02}.png", photo(number)[: 500 if number % 2 else None])
    loader = """
    from PIL import ImageFile
    ImageFile.LOAD_TRUNCATED_IMAGES = True
    train_loader = DataLoader(Photos("data"), 2)
    """
    result = job.script(PHOTOS + loader + STEP).scan()
    assert result.alarms() == ["sample-warning"]
    assert indexes_of(result.finding("sample-warning")) == list(range(1, 30, 2))
