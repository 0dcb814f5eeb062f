"""Folders of recordings, videos, arrays, tables and shards."""

import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image, ImageDraw

from ..support import Job
from . import files_of_each_kind as made

VALID = made.valid()


def scanned(job, files, *options):
    for name, content in files.items():
        job.write(f"data/{name}", content)
    return job.run("scan-dataset", *options, "data")


def errors(result, check="sample-error"):
    samples = [sample for finding in result.findings(check) for sample in finding["samples"]]
    return {sample["files"][0].removeprefix("data/"): sample["error"] for sample in samples}


def zeroed(content, start, stop=None):
    start, stop = int(start * len(content)), int((stop or 1) * len(content))
    return content[:start] + bytes(stop - start) + content[stop:]


def without(job, *packages):
    for package in packages:
        (job.root / "hidden").mkdir(exist_ok=True)
        (job.root / "hidden" / f"{package}.py").write_text("raise ImportError")
    job.environment["PYTHONPATH"] = str(job.root / "hidden")


def test_valid_files_of_each_kind_pass(job):
    drawing = Image.new("RGB", (900, 900), "white")
    ImageDraw.Draw(drawing).ellipse((10, 10, 90, 90), "red")
    piped = bytearray(made.plain_wav(100))
    piped[4:8] = piped[40:44] = b"\xff" * 4
    odd = {
        "saved on windows.jsonl": b'\xef\xbb\xbf{"a": NaN}\r\n\r\n{"a": "\xe9\xa1\x94"}',
        "piped.wav": bytes(piped),
        "piped.flac": made.piped("flac", "flac"),
        "no index.mp3": made.piped("mp3", "mp3", write_xing="0"),
        "silence.WAV": made.plain_wav(16_000),
        "packed on a mac.zip": made.zipped({"__MACOSX/._0.jpg": b"\0\5\26\7", "folder/": b""}),
        "mostly white.webp": made.written(lambda file: drawing.save(file, "WEBP")),
        "mostly white, lossless.webp": made.written(
            lambda file: drawing.save(file, "WEBP", lossless=True)
        ),
        "no rows.npy": made.array(np.zeros((0, 3))),
    }
    result = scanned(job, VALID | odd)
    result.assert_passes()
    assert result.report["loaders"][0]["scan"]["scanned"] == len(VALID) + len(odd)


def test_each_kind_is_an_error_when_it_is_cut_short(job):
    cut = {name: content[: len(content) * 7 // 10] for name, content in VALID.items()}
    assert set(errors(scanned(job, cut))) == set(VALID)


def test_damage_that_leaves_the_size_as_it_was(job):
    whole = made.tar({"0.cls": b"1", "1.cls": b"2", "2.cls": b"3"})
    files = {
        "download.webp": zeroed(VALID["lossy.webp"], 0.6),
        "chunk.h5": zeroed(VALID["store.h5"], 0.5, 0.51),
        "member.zip": zeroed(VALID["shard.zip"], 0.5, 0.51),
        "frames.flac": zeroed(VALID["sound.flac"], 0.5, 0.6),
        "header.tar": whole[:1024] + b"?" * 512 + whole[1536:],
        "download.tar": zeroed(made.tar({f"{n}.txt": b"a" * 3000 for n in range(9)}), 0.4),
        "download.ogg": zeroed(VALID["sound.ogg"], 0.6),
        "download.mkv": zeroed(VALID["film.mkv"], 0.3),
        "download.arrow": zeroed(VALID["stream.arrow"], 0.6),
        "strip.tif": zeroed(made.picture("TIFF", compression="tiff_adobe_deflate"), 0.4, 0.5),
        "between members.tar": whole[:2048],
        "member.tar": made.tar(
            {"7.jpg": made.picture("JPEG")[:900], "8.jpg": made.picture("JPEG")}
        ),
        "line.jsonl": b'{"a": 1}\n{"a": \n{"a": 3}\n',
        "no sound.wav": made.plain_wav(0),
        "pointer.parquet": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n",
    }
    found = errors(scanned(job, files))
    assert set(found) == set(files)
    assert "7.jpg" in found["member.tar"] and "8.jpg" not in found["member.tar"]
    assert "line 2" in found["line.jsonl"] and "Git LFS" in found["pointer.parquet"]


def test_damage_in_the_middle_of_a_video_is_seen(job):
    result = scanned(
        job, {"a.mp4": zeroed(VALID["film.mp4"], 0.5, 0.52), "b.mp4": VALID["film.mp4"]}
    )
    assert set(errors(result) | errors(result, "sample-warning")) == {"a.mp4"}


@pytest.mark.xdist_group("undecoded")
class TestWhatIsNotDecoded:
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, tmp_path_factory):
        class Marks:
            def __reduce__(self):
                return open, (str(job.root / "unpickled"), "w")

        job, nested = Job(tmp_path_factory.mktemp("undecoded")), made.zipped({"a.txt": b"a"})
        for _ in range(3):
            nested = made.zipped({"inner.zip": nested})
        bomb = io.BytesIO()
        with zipfile.ZipFile(bomb, "w") as out:
            out.writestr("zeros.npy", b"")
            out.infolist()[0].file_size = 1 << 40
        without(job, "av", "pyarrow", "soundfile")
        files = {name: VALID[name] for name in ("lossy.webp", "sound.flac", "table.parquet")}
        files |= {"objects.npy": made.array(np.array([Marks()])), "a.pkl": pickle.dumps(Marks())}
        files |= {
            "nested.zip": nested,
            "bomb.npz": bomb.getvalue(),
            "plain.wav": VALID["sound.wav"],
        }
        return scanned(job, files)

    def test_the_scan_is_incomplete(self, result):
        assert (result.status, result.alarms()) == (3, [])

    def test_the_package_is_named(self, result):
        assert "sound.flac): sound needs a decoder: pip install soundfile" in result.not_examined
        assert "table.parquet): Parquet needs a decoder: pip install pyarrow" in result.not_examined
        assert "plain.wav" not in result.not_examined

    def test_nothing_is_unpickled(self, result):
        assert "objects.npy" in result.not_examined and "a.pkl" in result.not_examined
        assert not (result.job.root / "unpickled").exists()

    def test_the_limits_are_stated(self, result):
        assert "nested.zip): beyond the limit: archives may be nested 3" in result.not_examined
        assert "bomb.npz): beyond the limit: a file may unpack to" in result.not_examined
