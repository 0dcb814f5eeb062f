"""Send the common libraries that open files in C through the scratch layer."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from .. import state
from ..hooks import when_imported, wrap
from . import files
from .layer import is_too_large_to_copy

Call = Callable[..., Any]


def _is_path(value: Any) -> bool:
    name = os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else ""
    return bool(name) and "://" not in name


def _for_reading(path: Any) -> Any:
    files.note_read(path)
    try:
        return files.readable(path)
    except OSError:
        return state.folder.layer + files.resolved(path)  # deleted, so nothing is there


def _for_writing(path: Any) -> Any:
    try:
        return files.writable(path)
    except (FileNotFoundError, NotADirectoryError):
        return _for_reading(path)  # the library reports the missing folder in its own way


def _for_mode(mode: str | None) -> Call:
    mode = mode or "r"
    if mode[0] in "wx":
        return _for_writing
    is_changed = mode[0] == "a" or "+" in mode
    return functools.partial(files.writable, keep_content=True) if is_changed else _for_reading


def _translating(translate: Call, position: int, keyword: str) -> Call:
    def call(real: Call, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position and _is_path(args[position]):
            args = (*args[:position], translate(args[position]), *args[position + 1 :])
        elif _is_path(kwargs.get(keyword)):
            kwargs[keyword] = translate(kwargs[keyword])
        try:
            return real(*args, **kwargs)
        except Exception as failure:
            failure.from_system = True  # type: ignore[attr-defined]
            raise

    return call


def _for_library(name: Any) -> Any:
    return files.readable(name) if "/" in os.fsdecode(name) else name


def _is_protected(path: Any) -> bool:
    return _is_path(path) and not files.layer.passes_through(files.resolved(path))


def _is_large(path: Any) -> bool:
    return is_too_large_to_copy(files.layer.locate(files.resolved(path)))


def _h5py_file(real: Call, self: Any, name: Any, mode: str = "r", *args: Any, **kw: Any) -> Any:
    if _is_path(name):
        if mode in ("r+", "a") and _is_protected(name) and _is_large(name):
            mode = "r"
        name = _for_reading(name) if mode == "r" else files.writable(name, mode != "w")
    return real(self, name, mode, *args, **kw)


def _lmdb_open(real: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_protected(path):
        return real(path, *args, **kwargs)
    kwargs.update(zip(("map_size", "subdir", "readonly"), args))
    in_folder = kwargs.get("subdir", True)
    data = os.path.join(os.fsdecode(path), "data.mdb") if in_folder else path
    if kwargs.get("readonly") or _is_large(data):
        # Even a reader writes to the lock file.
        kwargs.update(readonly=True, lock=False)
        located = os.fsdecode(_for_reading(data))
    else:
        if in_folder and kwargs.get("create", True) and not os.path.isdir(path):
            os.mkdir(path)
        located = files.writable(data, keep_content=True)
    return real(os.path.dirname(located) if in_folder else located, **kwargs)


def _sqlite_connect(real: Call, database: Any, *args: Any, **kwargs: Any) -> Any:
    name, query = os.fsdecode(database), ""
    if kwargs.get("uri") and name.startswith("file:"):
        from urllib.parse import unquote, urlsplit

        parts = urlsplit(name)
        name, query = unquote(parts.path), parts.query
    if name in ("", ":memory:") or "mode=memory" in query or not _is_protected(name):
        return real(database, *args, **kwargs)
    from urllib.parse import quote

    if _is_large(name):
        located, query = os.path.abspath(_for_reading(name)), "mode=ro&immutable=1"
    else:
        try:
            located = files.writable(name, keep_content=True)
        except FileNotFoundError:
            return real(database, *args, **kwargs)
        if os.path.exists(name + "-wal"):
            files.writable(name + "-wal", keep_content=True)
    return real(f"file:{quote(located)}?{query}", *args, **{**kwargs, "uri": True})


def _memmap(real: Call, cls: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
    kwargs.update(zip(("dtype", "mode", "offset", "shape", "order"), args))
    # "r+" is NumPy's default, so data that is only read is often opened for writing.
    if kwargs.get("mode", "r+") == "r+" and _is_protected(filename) and _is_large(filename):
        kwargs["mode"] = "c"
    return real(cls, filename, **kwargs)


def _subclass_with_path(module: Any, name: str, translate: Call) -> None:
    base = getattr(module, name, None)
    if not isinstance(base, type):
        return

    class Guarded(base):  # type: ignore[misc, valid-type]
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            _translating(translate, 0, "filename")(super().__init__, *args, **kwargs)

    Guarded.__name__ = Guarded.__qualname__ = name
    Guarded.__module__ = module.__name__
    setattr(module, name, Guarded)


def _patch_torch(torch: Any) -> None:
    _subclass_with_path(torch._C, "PyTorchFileWriter", _for_writing)
    for module in (torch.jit.ScriptModule, torch.jit.RecursiveScriptModule):
        wrap(module, "save", _translating(_for_writing, 1, "f"))
    trace = _translating(_for_writing, 1, "path")
    wrap(torch.autograd.profiler.profile, "export_chrome_trace", trace)
    wrap(torch.jit, "load", _translating(_for_reading, 0, "f"))
    wrap(torch, "load", _torch_load)


def _torch_load(real: Call, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("mmap"):
        return _translating(_for_reading, 0, "f")(real, *args, **kwargs)
    return real(*args, **kwargs)


def _patch_cv2(cv2: Any) -> None:
    for name in ("imread", "imreadmulti"):
        wrap(cv2, name, _translating(_for_reading, 0, "filename"))
    for name in ("imwrite", "imwritemulti"):
        wrap(cv2, name, _translating(_for_writing, 0, "filename"))


def _patch_safetensors(safetensors: Any) -> None:
    wrap(safetensors, "serialize_file", _translating(_for_writing, 1, "filename"))
    wrap(safetensors, "safe_open", _translating(_for_reading, 0, "filename"))


def _patch_tokenizers(tokenizers: Any) -> None:
    """transformers saves the tokenizer with every checkpoint."""
    cls = tokenizers.Tokenizer
    with contextlib.suppress(TypeError):  # a build whose classes are immutable
        wrap(cls, "save", _translating(_for_writing, 1, "path"))
        wrap(cls, "from_file", _translating(_for_reading, 0, "path"))
        cls.from_file = staticmethod(cls.from_file)


def _patch_sentencepiece(sentencepiece: Any) -> None:
    wrap(
        sentencepiece.SentencePieceProcessor,
        "LoadFromFile",
        _translating(_for_reading, 1, "filename"),
    )


def _sound_file(real: Call, self: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
    translate = _for_mode(args[0] if args else kwargs.get("mode"))
    return _translating(translate, 1, "file")(real, self, file, *args, **kwargs)


def _patch_sqlite(sqlite3: Any) -> None:
    wrap(sqlite3, "connect", _sqlite_connect)
    sqlite3.dbapi2.connect = sqlite3.connect


def _arrow_map(real: Call, path: Any, mode: str = "r") -> Any:
    return real(_for_reading(path) if mode in ("r", "rb") else files.writable(path, True), mode)


def _patch_arrow(pyarrow: Any) -> None:
    class OSFile(pyarrow.OSFile):  # type: ignore[misc]
        def __new__(cls, path: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            call = _translating(_for_mode(mode), 1, "path")
            return call(super().__new__, cls, path, mode, *args, **kwargs)

    pyarrow.OSFile = OSFile
    wrap(pyarrow, "memory_map", _arrow_map)
    wrap(pyarrow, "input_stream", _translating(_for_reading, 0, "source"))


def _patch_parquet(parquet: Any) -> None:
    wrap(parquet.ParquetWriter, "__init__", _translating(_for_writing, 1, "where"))
    wrap(parquet.ParquetFile, "__init__", _translating(_for_reading, 1, "source"))
    wrap(parquet, "read_table", _translating(_for_reading, 0, "source"))


def _patch_numpy(numpy: Any) -> None:
    numpy.memmap.__new__ = staticmethod(functools.partial(_memmap, numpy.memmap.__new__))


def install() -> None:
    when_imported("torch", _patch_torch)
    when_imported("cv2", _patch_cv2)
    when_imported("safetensors", _patch_safetensors)
    when_imported("tokenizers", _patch_tokenizers)
    when_imported("sentencepiece", _patch_sentencepiece)
    when_imported("soundfile", lambda soundfile: wrap(soundfile.SoundFile, "__init__", _sound_file))
    when_imported("sqlite3", _patch_sqlite)
    when_imported("pyarrow", _patch_arrow)
    when_imported("pyarrow.parquet", _patch_parquet)
    when_imported("torch.export", lambda m: wrap(m, "load", _translating(_for_reading, 0, "f")))
    when_imported("numpy", _patch_numpy)
    when_imported("h5py", lambda h5py: wrap(h5py.File, "__init__", _h5py_file))
    when_imported("lmdb", lambda lmdb: wrap(lmdb, "open", _lmdb_open))
    load_library = _translating(_for_library, 1, "name")
    when_imported("ctypes", lambda ctypes: wrap(ctypes.CDLL, "__init__", load_library))
