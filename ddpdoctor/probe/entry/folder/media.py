"""Sound and video, to their last frame."""

from __future__ import annotations

import warnings
import wave

from . import containers
from .faults import (
    BadFile,
    DamagedMedia,
    EmptyFile,
    NotDecoded,
    TruncatedFile,
    UndecodableFile,
    decoding,
    lacking,
)
from .item import Item, goes_on, library

_FRAMES_AT_ONCE = 1 << 18
# With no index, the length of these is estimated from the first frame's bit rate.
_ESTIMATED = ("MP3",)
# What a stream that was written through a pipe declares.
_UNKNOWN_LENGTH = 1 << 62
# libsndfile's codes for an encoding that it does not support, or has not implemented.
_LACKS_CODEC = (4, 18)
# FFmpeg reads the duration of these from the file. That of the others it estimates.
_WITH_DURATION = {"flac", "mov", "matroska", "avi", "asf", "flv"}
# FFmpeg would open the files and addresses that a playlist names.
_NO_OTHER_FILES = {"protocol_whitelist": "none"}
# A file may end so much before its declared duration, since muxers round and pad.
_SHORTFALL_SECONDS, _SHORTFALL_SHARE = 0.5, 0.05


def sound(item: Item) -> None:
    containers.require_whole(item)
    if library("soundfile") is not None:
        _with_soundfile(item)
    elif library("av") is not None:
        _with_ffmpeg(item, "audio")
    elif item.extension == ".wav":
        _with_wave(item)
    else:
        raise lacking("sound", "soundfile")


def sound_by_ffmpeg(item: Item) -> None:
    containers.require_whole(item)
    if library("av") is None:
        raise lacking(f"sound in {item.extension}", "av")
    _with_ffmpeg(item, "audio")


def video(item: Item) -> None:
    containers.require_whole(item)
    if library("av") is not None:
        _with_ffmpeg(item, "video", "audio")
    elif item.path and library("cv2") is not None:
        _with_opencv(item)
    else:
        raise lacking("video", "av")


def _with_soundfile(item: Item) -> None:
    soundfile = library("soundfile")
    try:
        opened = soundfile.SoundFile(item.file)
    except RuntimeError as error:
        _with_another(item, error)
        return
    if opened.frames >= _UNKNOWN_LENGTH and library("av") is not None:
        _with_ffmpeg(item, "audio")
        return
    width = 2 * opened.channels
    count, block = 0, memoryview(bytearray(width * _FRAMES_AT_ONCE))
    with decoding("soundfile"), opened:
        if opened.frames >= _UNKNOWN_LENGTH:
            raise lacking("sound that does not declare its length", "av")
        # No further than it declares, as a tag may follow.
        while frames := opened.buffer_read_into(block[: (opened.frames - count) * width], "int16"):
            count += frames
            goes_on()
    if not count:
        raise EmptyFile("it has a header, and no sound")
    is_declared = opened.format not in _ESTIMATED or _has_mp3_index(item)
    if is_declared and count < opened.frames - opened.samplerate // 10:
        raise TruncatedFile(f"it has {count:,} of the {opened.frames:,} frames that it declares")


def _has_mp3_index(item: Item) -> bool:
    tag = item.at(0, 10)
    skipped = sum(byte << 7 * n for n, byte in enumerate(tag[:5:-1])) if tag[:3] == b"ID3" else 0
    first_frame = item.at(skipped, 200)
    return b"Xing" in first_frame or b"Info" in first_frame


def _with_another(item: Item, error: Exception) -> None:
    """soundfile lacks some codecs that these containers may hold."""
    refusal = getattr(error, "error_string", str(error))
    is_other_container = item.at(4, 4) == b"ftyp" or item.at(0, 4) == b"\x1a\x45\xdf\xa3"
    if library("av") is not None:
        try:
            _with_ffmpeg(item, "audio")
        except BadFile:
            raise UndecodableFile(f"soundfile: {refusal}") from None
    elif is_other_container or getattr(error, "code", None) in _LACKS_CODEC:
        raise lacking("sound in a codec that soundfile lacks", "av")
    else:
        raise UndecodableFile(f"soundfile: {refusal}")


def _with_wave(item: Item) -> None:
    if item.at(0, 4) not in (b"RIFF", b"RF64", b"RIFX", b"NIST"):
        raise UndecodableFile(f"it is no WAV file; it begins with {item.at(0, 16)!r}")
    try:
        with wave.open(item.file, "rb") as opened:
            if not opened.readframes(1):
                raise EmptyFile("it has a header, and no sound")
            while opened.readframes(_FRAMES_AT_ONCE):
                goes_on()
    except EOFError:
        raise TruncatedFile("it ends inside its header") from None
    except wave.Error:
        raise lacking("sound that is not plain PCM", "soundfile") from None


def _with_ffmpeg(item: Item, *types: str) -> None:
    if complaints := complaints_of_ffmpeg(item, *types):
        warnings.warn(DamagedMedia(f"FFmpeg conceals damage: {complaints[0]}"), stacklevel=1)


def complaints_of_ffmpeg(item: Item, *types: str) -> list[str]:
    """Decode the streams of these types. Returns what it had to work around."""
    av = library("av")
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)
    item.file.seek(0)
    frames, end, complaints = 0, 0.0, []
    with decoding("FFmpeg"), av.open(item.file, "r", container_options=_NO_OTHER_FILES) as opened:
        streams = [stream for stream in opened.streams if stream.type in types]
        for stream in streams:
            if stream.codec_context is None:
                raise NotDecoded("the installed FFmpeg lacks the codec")
            stream.codec_context.thread_count = 1
        with av.logging.Capture() as logged:
            for packet in opened.demux():
                if packet.pts is not None:
                    end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                for frame in packet.decode() if packet.stream.type in types else ():
                    frames += 1
                    complaints += [f"frame {frames:,} is corrupt"] * bool(frame.is_corrupt)
                goes_on()
        container = opened.format.name.partition(",")[0]
        is_declared = container in _WITH_DURATION or (container == "mp3" and _has_mp3_index(item))
        is_declared &= item.at(4, 4) != b"\xff" * 4  # an AVI that was written through a pipe
        declared = (opened.duration or 0) / av.time_base * is_declared
    if not frames:
        raise EmptyFile("it has no frame")
    if 0 < end < declared * (1 - _SHORTFALL_SHARE) - _SHORTFALL_SECONDS:
        raise TruncatedFile(f"it has {end:.1f} of the {declared:.1f} s that it declares")
    return [*(message.strip() for _, _, message in logged), *complaints]


def _with_opencv(item: Item) -> None:
    opencv = library("cv2")
    capture, frames = opencv.VideoCapture(item.path, opencv.CAP_FFMPEG), 0
    while capture.grab():
        frames += 1
        goes_on()
    # For many containers this is an estimate, and its FFmpeg has few codecs.
    expected = capture.get(opencv.CAP_PROP_FRAME_COUNT)
    capture.release()
    if not frames or frames < expected * (1 - _SHORTFALL_SHARE) - 1:
        raise lacking("video that OpenCV does not read to its end", "av")
