"""Notice that the script has gone far enough, examine what is left, and say why it stopped."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

from ..evidence.job import Crash, Finished
from . import blame, distributed, frames, state, teardown
from .hooks import when_imported, wrap

# A warm-up may take a few steps before the first loader is built.
_STEPS_WITHOUT_LOADER = 5
# The runner nudges once a second. Without gradients, training and its loader may be yet to come.
_NUDGES_IN_FORWARD = {True: 2, False: 20}
_ARGUMENT_PARSERS = ("argparse.py", "optparse.py")
_PARSERS = re.compile(r"(click|typer|absl)\b")
_ARGUMENT_ERRORS = (
    "FireExit",
    "DocoptExit",
    "IllegalFlagValueError",
    "UnrecognizedFlagError",
    "OverrideParseException",
    "ConfigCompositionException",
)

# Set by the loader capture.
examine_remaining: Callable[[], None] = lambda: None  # noqa: E731
take_up_idle_datasets: Callable[[], None] = lambda: None  # noqa: E731
has_loaders: Callable[[], bool] = lambda: False  # noqa: E731
is_doubtful: Callable[[BaseException], bool] = lambda error: False  # noqa: E731
last_loader = ""
spent_loaders: set[str] = set()
_steps = 0
_nudges_in_forward = 0
_finishing_pid = 0


def run(body: Callable[[], Any], is_main: bool) -> None:
    """Run a script or a process's target to its end."""
    try:
        body()
    except BaseException as error:
        crash = None if state.is_worker else _crash(error)
        if crash is None:
            _finish("end")
            raise
        crash.main = is_main or state.takes_part()
        state.emit(crash)
        if not crash.main:
            raise
        with contextlib.suppress(Exception):
            traceback.print_exception(type(error), error, error.__traceback__)
        # Exiting would make the other ranks fail in turn, and bury the cause.
        stop("crash")
    _finish("end")


def stop(reason: str, innermost: FrameType | None = None) -> NoReturn:
    """Examine what is left, then wait for the runner to end the job."""
    _finish(reason, innermost)
    while True:
        time.sleep(3600)


def has_finished() -> bool:
    return _finishing_pid == os.getpid()


def on_nudge(number: int, frame: FrameType | None) -> None:
    global _nudges_in_forward
    if state.is_loading() or state.scanning or has_finished():
        return
    if os.path.exists(state.folder.finish_flag):
        stop("asked", frame)
    if (
        state.plan.command != "rehearse"
        and state.replayed
        and any(f.function == "_call_impl" for f in frames.stack(frame))
    ):
        _nudges_in_forward += 1
        if _nudges_in_forward >= _NUDGES_IN_FORWARD[sys.modules["torch"].is_grad_enabled()]:
            stop("slow-forward", frame)


def _finish(reason: str, innermost: FrameType | None = None) -> None:
    global _finishing_pid
    if state.is_worker or has_finished():
        return
    _finishing_pid = os.getpid()
    if reason == "end":
        teardown.note_good_end()
    place = frames.caller(innermost)
    if reason in ("step", "slow-forward") and state.plan.command != "rehearse":
        take_up_idle_datasets()
    examine_remaining()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    is_rank = state.joined_in == os.getpid()
    state.emit(Finished(reason, place, last_loader, is_rank, sorted(spent_loaders)))


def _crash(error: BaseException) -> Crash | None:
    if isinstance(error, SystemExit) and error.code in (None, 0):
        return None
    kind = _kind(error)
    if isinstance(error, SystemExit) and error.__context__ and kind == "exit":
        # mp.spawn and Hydra turn the exception into an exit status.
        error = error.__context__
        kind = _kind(error)
    failure = blame.failure_of(error)
    if kind == "exit" and isinstance(getattr(error, "code", None), int):
        failure.message = f"the script exited with status {failure.message}"
    place = failure.place
    return Crash(
        kind,
        failure,
        after_replay=state.replayed,
        wanted_launcher=distributed.wanted_launcher,
        doubtful=is_doubtful(error),
        source=linecache.getline(place.file, place.line).strip() if place else "",
        culprits=getattr(error, "ddpdoctor_culprits", []),
    )


def _kind(error: BaseException) -> str:
    stack = frames.frames_of(error)
    kinds = [cls for e in (error, error.__context__) for cls in type(e).__mro__]
    classes = {cls.__name__ for cls in kinds}
    # Other libraries, wandb among them, have a UsageError too.
    is_usage = any(c.__name__ == "UsageError" and _PARSERS.match(c.__module__) for c in kinds)
    if is_usage or classes.intersection(_ARGUMENT_ERRORS):
        return "arguments"
    if isinstance(error, SystemExit):
        if any(frame.file.endswith(_ARGUMENT_PARSERS) for frame in stack):
            return "arguments"
        is_runpy = not stack or stack[-1].file.endswith("runpy.py")
        return "target" if is_runpy or "TargetError" in classes else "exit"
    if isinstance(error, EOFError) and "reading a line" in str(error):
        return "stdin"
    return "stdin" if "BdbQuit" in classes else "exception"


def on_step(real: Callable[..., Any] | None = None, /, *args: Any, **kwargs: Any) -> Any:
    global _steps
    state.refuse_in_reimport("trains")
    if not state.is_loading() and not state.scanning:
        _steps += 1
        if has_loaders() or _steps > _STEPS_WITHOUT_LOADER:
            stop("step")
    return real(*args, **kwargs) if real else None


def _on_thread_error(real: Callable[..., None], details: Any) -> None:
    failure = blame.failure_of(details.exc_value)
    if failure.place and not state.is_loading() and details.exc_type is not SystemExit:
        # Paddle loads in a thread, and its main thread then hangs or fails without the cause.
        is_fatal = any("/paddle/io/dataloader/" in frame.file for frame in failure.frames)
        state.emit(Crash("thread", failure, main=is_fatal, after_replay=state.replayed))
    real(details)


def _on_parameter(*details: Any) -> None:
    if has_loaders() and not state.is_loading() and not state.scanning:
        stop("built")


def _patch_torch(torch: Any) -> None:
    if state.plan.command == "rehearse":
        return
    wrap(torch.autograd, "backward", on_step)
    sys.modules["torch.optim.optimizer"].register_optimizer_step_pre_hook(lambda *_: on_step())
    if state.plan.stop_at_built:
        torch.nn.modules.module.register_module_parameter_registration_hook(_on_parameter)


def install() -> None:
    when_imported("torch", _patch_torch)
    wrap(threading, "excepthook", _on_thread_error)
