"""Valid files of each kind that a folder scan decodes, made by the field's own libraries."""

import gzip
import io
import tarfile
import wave
import zipfile

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
import soundfile
from PIL import Image

RANDOM = np.random.default_rng(0)
SOUND = RANDOM.uniform(-0.5, 0.5, 48_000)
PICTURES = [Image.fromarray(RANDOM.integers(0, 256, (48, 64, 3), dtype="u1")) for _ in range(12)]
TABLE = pa.table({"text": [f"row {n}" for n in range(2000)]})


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def picture(kind, frames=1, **options):
    more = {"save_all": True, "append_images": PICTURES[1:frames]} if frames > 1 else {}
    return written(lambda file: PICTURES[0].save(file, kind, **more, **options))


def recording(kind):
    return written(lambda file: soundfile.write(file, SOUND, 16_000, format=kind))


def plain_wav(frames):
    def write(file):
        with wave.open(file, "wb") as out:
            out.setparams((1, 2, 16_000, 0, "NONE", ""))
            out.writeframes(bytes(2 * frames))

    return written(write)


def film(container, codec="mpeg4"):
    def write(file):
        with av.open(file, "w", container) as out:
            stream = out.add_stream(codec, 10, width=64, height=48)
            for each in PICTURES:
                out.mux(stream.encode(av.VideoFrame.from_image(each)))
            out.mux(stream.encode())

    return written(write)


def piped(container, codec, **options):
    """As FFmpeg writes it where it cannot go back to fill in the length."""

    class Pipe(io.BytesIO):
        def seekable(self):
            return False

    frame = av.AudioFrame.from_ndarray((SOUND[None] * 2**15).astype("i2"), "s16", "mono")
    frame.sample_rate, file = 16_000, Pipe()
    with av.open(file, "w", container, options=options) as out:
        stream = out.add_stream(codec, 16_000, layout="mono")
        out.mux([*stream.encode(frame), *stream.encode()])
    return file.getvalue()


def array(values=SOUND):
    return written(lambda file: np.save(file, values))


def hdf5(file):
    with h5py.File(file, "w") as out:
        out.create_dataset("clips/sound", data=SOUND, chunks=(4000,), compression="gzip")
        out["name"] = "a scalar"


def arrow(new):
    def write(file):
        with new(file, TABLE.schema) as out:
            out.write_table(TABLE, 500)

    return written(write)


def tar(members, mode="w"):
    def write(file):
        with tarfile.open(fileobj=file, mode=mode) as out:
            for name, content in members.items():
                entry = tarfile.TarInfo(name)
                entry.size = len(content)
                out.addfile(entry, io.BytesIO(content))

    return written(write)


def zipped(members):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as out:
            for name, content in members.items():
                out.writestr(name, content)

    return written(write)


def valid():
    lines = b"".join(b'{"text": "row %d"}\n' % n for n in range(51))
    members = {"0.jpg": picture("JPEG"), "0.cls": b"3", "0.wav": recording("WAV"), "0.npy": array()}
    return {
        "animation.gif": picture("GIF", 6),
        "animation.png": picture("PNG", 6),
        "pages.tif": picture("TIFF", 6),
        "lossy.webp": picture("WEBP"),
        **{
            f"sound.{kind.lower()}": recording(kind)
            for kind in ("WAV", "FLAC", "OGG", "MP3", "AIFF")
        },
        **{f"{kind}.wav": recording(kind) for kind in ("RF64", "NIST")},
        "sound.au": recording("AU"),
        "sound.caf": recording("CAF"),
        "film.mp4": film("mp4"),
        "film.mkv": film("matroska"),
        "film.avi": film("avi"),
        "array.npy": array(),
        "arrays.npz": written(lambda file: np.savez_compressed(file, a=SOUND, b=SOUND)),
        "weights.safetensors": safetensors.numpy.save({"a": SOUND}),
        "store.h5": written(hdf5),
        "table.parquet": written(lambda file: pq.write_table(TABLE, file)),
        "file.arrow": arrow(pa.ipc.new_file),
        "stream.arrow": arrow(pa.ipc.new_stream),
        "rows.jsonl": lines,
        "rows.jsonl.gz": gzip.compress(lines),
        "shard.tar": tar(members),
        "shard.tar.gz": tar(members, "w:gz"),
        "shard.zip": zipped(members),
    }
