"""The kernel's interface for stopping a thread, and for reading and setting its registers."""

from __future__ import annotations

import ctypes
import os
import signal

from .abi import ABI

WRITE_WORD, CONTINUE, DETACH, TO_END_OF_CALL, LISTEN = 5, 7, 17, 24, 0x4208
FORKED, VFORKED, CLONED, EXECUTED, TRAPPED, STOPPED = 1, 2, 3, 4, 7, 128
ALL_THREADS = 0x40000000
_EVENT_MESSAGE, _GET_REGISTERS, _SET_REGISTERS, _SEIZE = 0x4201, 0x4204, 0x4205, 0x4206
_GENERAL_REGISTERS = _SET_PARENT_DEATH_SIGNAL = 1
_MARK_CALL_STOPS, _KILL_ON_EXIT = 1, 1 << 20
_EVENTS = sum(1 << event for event in (FORKED, VFORKED, CLONED, EXECUTED, TRAPPED))

_libc = ctypes.CDLL(None, use_errno=True)
_ptrace = _libc.ptrace
_ptrace.argtypes, _ptrace.restype = [ctypes.c_long] * 4, ctypes.c_long
# These are used again and again, since each trapped call waits for this code.
_registers = (ctypes.c_long * ABI.register_count)()
_vector = (ctypes.c_long * 2)(ctypes.addressof(_registers), ctypes.sizeof(_registers))
_VECTOR_ADDRESS = ctypes.addressof(_vector)


def request(what: int, thread: int, data: int = 0, address: int = 0) -> None:
    """Raises ProcessLookupError if the thread has been killed meanwhile."""
    if _ptrace(what, thread, address, data) < 0:
        raise OSError(ctypes.get_errno(), f"ptrace: {os.strerror(ctypes.get_errno())}")


def seize(thread: int) -> None:
    """Its children are traced too, and all are killed if the tracer dies."""
    request(_SEIZE, thread, _EVENTS | _MARK_CALL_STOPS | _KILL_ON_EXIT)


def die_with_parent() -> None:
    _libc.prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL, 0, 0, 0)


def event_message(thread: int) -> int:
    message = ctypes.c_long()
    request(_EVENT_MESSAGE, thread, ctypes.addressof(message))
    return message.value


def registers(thread: int) -> list[int]:
    request(_GET_REGISTERS, thread, _VECTOR_ADDRESS, _GENERAL_REGISTERS)
    return _registers[:]


def set_registers(thread: int, values: list[int]) -> None:
    _registers[:] = values  # type: ignore[assignment]
    request(_SET_REGISTERS, thread, _VECTOR_ADDRESS, _GENERAL_REGISTERS)
    _vector[1] = ctypes.sizeof(_registers)  # gVisor leaves 0 there


def set_call(thread: int, values: list[int], number: int) -> None:
    """At the start of a call, make it another one; -1 skips it."""
    if ABI.number_set:
        value = ctypes.c_int(number)
        vector = (ctypes.c_long * 2)(ctypes.addressof(value), ctypes.sizeof(value))
        request(_SET_REGISTERS, thread, ctypes.addressof(vector), ABI.number_set)
    else:
        values[ABI.number] = number
    set_registers(thread, values)
