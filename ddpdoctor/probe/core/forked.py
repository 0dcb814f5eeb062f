"""Try something on the job's own objects in a fork, where it cannot change them."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import warnings
from collections.abc import Callable
from typing import TypeVar

from .process import process

T = TypeVar("T")
_SECONDS = 20


def result_of(call: Callable[[], T]) -> T | None:
    """None if it raises, or takes too long."""
    reading, writing = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about forking with threads; and the call's own
        child = os.fork()
        if not child:
            with contextlib.suppress(BaseException), contextlib.redirect_stdout(None):
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(_SECONDS)
                process.become_worker()
                with open(writing, "wb") as pipe:
                    pipe.write(pickle.dumps(call()))
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as pipe:
        answer = pipe.read()
    with contextlib.suppress(ChildProcessError):  # the job may reap all children itself
        os.waitpid(child, 0)
    return pickle.loads(answer) if answer else None
