"""What a scan finds beyond a failing `__getitem__`; and the scan of a folder."""

import io

import numpy as np
import pytest
from PIL import Image

from ..support import indexes_of, text_of


def encoded(kind, **options):
    pixels = np.random.default_rng(0).integers(0, 255, (64, 96, 3), dtype=np.uint8)
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, kind, **options)
    return data.getvalue()


@pytest.fixture(scope="module")
def deep(new_job):
    job = new_job()
    for number in range(40):
        job.write(f"photos/{number}.jpg", encoded("JPEG")[: 2000 if number == 9 else None])
    for number in range(3):
        job.write(f"shards/{number}.txt", "1\n2\nx\n" if number == 1 else "1\n2\n3\n")
    job.script("""
        import ctypes, warnings
        import cv2

        class Made(Numbers):
            def __init__(self, make, count=3000):
                super().__init__(count)
                self.make = make
            def __getitem__(self, i):
                return self.make(i)

        class Retries(Numbers):
            cache = {}
            def __getitem__(self, i):
                try:
                    self.cache[i]
                except KeyError:
                    self.cache[i] = i
                for _ in range(3):
                    try:
                        return 1 // (i - 2222)
                    except ZeroDivisionError:
                        i += 1

        class Batched(Numbers):
            def __getitems__(self, indexes):
                return [1 // (i - 2222) for i in indexes]

        class Named(Dataset):
            def __getitem__(self, name):
                return int(name)

        class Shards(IterableDataset):
            def __iter__(self):
                return (int(line) for n in range(3) for line in open(f"shards/{n}.txt"))

        def decode(rows):
            return [1 // (row - 2222) + (row == 1111 and len(ctypes.string_at(0))) for row in rows]

        def spoil(i, spoilt=[]):
            spoilt += [i] * (i == 2998)
            return len(ctypes.string_at(0)) if i == 2999 and spoilt else i

        def complain(i):
            return i == 2222 and warnings.warn("no caption")

        def mask(i):
            return torch.ones(2), torch.tensor([0, {5: 3, 6: 255, 7: -100}.get(i, 2)])

        decoding = DataLoader(Made(int), 8, collate_fn=decode)
        photos = DataLoader(Made(lambda i: cv2.imread(f"photos/{i}.jpg").shape, 40), 8)
        warns = DataLoader(Made(lambda i: bool(complain(i))), 8)
        retries = DataLoader(Retries(3000), 8)
        batched = DataLoader(Batched(3000), 8)
        named = DataLoader(Named(), sampler=["1", "2", "three"])
        shards = DataLoader(Shards())
        masks = DataLoader(Made(mask, 20), 4)
        rare_nan = DataLoader(Made(lambda i: {"x": [1.0, float("nan") if i == 2222 else 0.0]}), 8)
    """)
    return job.scan("--num-classes", "3", "--ignore-label", "255")


@pytest.mark.parametrize(
    ("loader", "check", "indexes"),
    [
        ("decoding", "sample-error", [2222]),
        ("decoding", "sample-crash", [1111]),
        ("photos", "sample-warning", [9]),
        ("warns", "sample-warning", [2222]),
        ("retries", "sample-warning", [2222]),
        ("batched", "sample-error", [2222]),
        ("named", "sample-error", ["three"]),
        ("shards", "sample-error", [5]),
        ("masks", "sample-invalid", [5]),
        ("rare_nan", "sample-invalid", [2222]),
    ],
)
def test_the_exact_samples_are_named(deep, loader, check, indexes):
    finding = deep.finding(check, loader)
    assert (indexes_of(finding), finding["severity"] == "note") == (indexes, False)


def test_the_shard_and_the_decoders_words_are_named(deep):
    assert deep.finding("sample-error", "shards")["samples"][0]["files"] == ["shards/1.txt"]
    assert "Premature end of JPEG" in text_of(deep.finding("sample-warning", "photos"))


def test_a_folder(job):
    turned = Image.Exif()
    turned[0x0112] = 6
    files = {
        "fine.JPG": encoded("JPEG"),
        "deep/fine.png": encoded("PNG"),
        "fine.gif": encoded("GIF"),
        "cut.jpg": encoded("JPEG")[:2000],
        "empty.png": b"",
        "page.jpg": b"<html>404</html>",
        "really-png.jpg": encoded("PNG"),
        "turned.jpg": encoded("JPEG", exif=turned),
        "notes.txt": b"",
    }
    for name, data in files.items():
        job.write(f"images/{name}", data)
    (job.folder / "images/gone.jpg").symlink_to("nowhere.jpg")
    (job.folder / "images/deep/loop").symlink_to("..")
    job.write("hidden/torch/__init__.py", "raise SystemExit('torch was imported')")
    job.environment["PYTHONPATH"] = str(job.folder / "hidden")
    result = job.run("scan-dataset", "images")
    found = {f["evidence"]["type"]: [s["files"] for s in f["samples"]] for f in result.findings()}
    assert found == {
        "TruncatedImage": [["images/cut.jpg"]],
        "EmptyFile": [["images/empty.png"]],
        "UndecodableImage": [["images/page.jpg"]],
        "BrokenLink": [["images/gone.jpg"]],
        "MislabelledImage": [["images/really-png.jpg"]],
        "DecodersDisagree": [["images/turned.jpg"]],
    }, result
    assert "1 .txt" in result.not_examined
    assert job.run("scan-dataset", "hidden").status == 3
