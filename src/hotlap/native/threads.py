"""The threads that share each launch, and the machine code that takes a call through its launches.

Every thread has a seat, which holds a range of the current launch's parts. A caller hires idle seats, gives each its
range, and then takes whatever the others have not, so it never waits for a thread that is asleep or has lost its core.
Seats outlive calls, and a thread touches a call's memory only once it has claimed a part, which the caller waits for.
"""

import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hotlap.hardware.cpu import usable_cores
from hotlap.native.codegen import jit
from hotlap.native.codegen.builder import BIT, I8, I32, I64, PTR, VOID, Function, Operand, Value
from hotlap.native.codegen.targets import InstructionSet, available
from hotlap.native.kernels.launch import SCRATCH_BYTES, WORKSPACE

WRONG_ARRAY = 2
"""A call's status when it has not started. It is 1 if a kernel hands the call on, and otherwise 0."""
MOST_ARRAYS = 4096
_ADDRESSES = 256
WORKSPACE_HEADER = _ADDRESSES + 8 * MOST_ARRAYS + SCRATCH_BYTES
"""The status, each array's address, and the caller's scratch memory."""

_PARTS_OF_A_THREAD = 12
_NEIGHBOURS = 3
"""A helper that is done looks for work in so many other seats. All of them, on 64 cores, would flood the bus."""
_IDLE_SPINS, _HIRED_SPINS, _PATIENT_SPINS = 10_000, 100_000, 2_000  # each takes 10 to 40 ns

# Offsets in bytes. The pool starts with these, and has a seat for each possible caller and then for each helper.
_CORES, _HELPERS, _ACQUIRE, _RELEASE, _YIELD, _CALLERS = 0, 8, 16, 24, 32, 128
_SEAT = 256
# A seat. All that passes between the caller and a helper in a launch is one cache line.
_RANGE, _LAUNCH, _BASES, _PARTS, _THREADS, _ROUND, _DONE = range(0, 56, 8)
_OWNER, _NEXT, _ASLEEP, _LOCK, _SCRATCH, _POOL = range(128, 176, 8)
# A schedule starts with these words, and then has each array's type and size. A launch starts with the next.
_LAUNCH_COUNT, _MOST_THREADS, _ARRAY_COUNT, _ITS_POOL, _ARRAYS = range(0, 40, 8)
_KERNEL, _MOST_PARTS, _ROUNDS, _LAUNCH_BYTES, _ARGUMENTS = range(0, 40, 8)
# From NumPy's and CPython's structs.
_HEAD, _TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
_TYPE, _ARRAY_DATA, _RANK, _SIZES, _DTYPE, _FLAGS = (_HEAD + at for at in (-8, 0, 8, 16, 40, 48))
_BYTE_ORDER, _TYPE_NUMBER, _C_CONTIGUOUS = _HEAD + 10, _HEAD + 12, 1

LAYOUT = {
    "POOL_CORES": _CORES, "POOL_HELPERS": _HELPERS, "POOL_ACQUIRE": _ACQUIRE, "POOL_RELEASE": _RELEASE,
    "POOL_YIELD": _YIELD, "SEAT": _SEAT, "SEAT_NEXT": _NEXT, "SEAT_LOCK": _LOCK, "SEAT_SCRATCH": _SCRATCH,
    "SEAT_POOL": _POOL, "SCHEDULE_POOL": _ITS_POOL, "SCHEDULE_LAUNCHES": _ARRAYS, "LAUNCH_KERNEL": _KERNEL,
    "LAUNCH_BYTES": _LAUNCH_BYTES, "WORKSPACE_BASES": _ADDRESSES, "WORKSPACE": WORKSPACE, "SCRATCH": SCRATCH_BYTES,
}  # fmt: skip
"""For an exported library, which does in C what `Pool` and `_call` do here."""


def _read(address: Value) -> Value:
    return address.f.emit(I64, f"load atomic i64, {address} seq_cst, align 8")


def _publish(address: Value, value: Operand) -> None:
    address.f.statement(f"store atomic {address.f.value(value, I64)}, {address} release, align 8")


def _change(how: str, address: Value, value: Operand) -> Value:
    """Returns the old value."""
    return address.f.emit(I64, f"atomicrmw {how} {address}, {address.f.value(value, I64)} seq_cst, align 8")


def _take_if_free(seat: Value, owner: Value) -> Value:
    f = seat.f
    pair = f.emit(VOID, f"cmpxchg {seat + _OWNER}, i64 0, {owner.to(I64)} seq_cst seq_cst, align 8")
    return f.emit(BIT, f"extractvalue {{i64, i1}} {pair.name}, 1")


def _has_parts(cursor: Value) -> Value:
    return (cursor & 0xFFFFFFFF) < (cursor >> 32)


def _pause(f: Function) -> None:
    if f.target.is_x86:
        f.intrinsic("llvm.x86.sse2.pause", VOID)
    elif "neon" in f.target.features:
        f.intrinsic("llvm.aarch64.isb", VOID, f.value(15, I32))


def _drain(f: Function) -> None:
    """Run the parts that are left in a seat."""
    seat, scratch = f.parameters(PTR, PTR)
    with f.forever() as leave_if:
        leave_if(~_has_parts(_read(seat + _RANGE)))
        leave_if(~_has_parts(cursor := _change("add", seat + _RANGE, 1)))
        launch, bases = (f.load(seat + field, PTR) for field in (_LAUNCH, _BASES))
        numbers = [f.load(seat + field, I64) for field in (_PARTS, _THREADS, _ROUND)]
        f.call_address(
            f.load(launch, PTR).name, I64, launch + _ARGUMENTS, bases, scratch, cursor & 0xFFFFFFFF, *numbers
        )
        _change("add", seat + _DONE, 1)


def help_out(f: Function) -> None:
    """A helper's thread. It ends if its lock cannot be acquired, which is how an exported library closes."""
    (seat,) = f.parameters(PTR)
    pool, scratch, spins = f.load(seat + _POOL, PTR), f.load(seat + _SCRATCH, PTR), f.variable(0)
    with f.forever():
        with f.when(_has_parts(_read(seat + _RANGE))):
            other, spins.value = f.variable(seat, PTR), 0
            has_more = _read(seat + _PARTS) > _read(seat + _THREADS)  # than one part for each
            with f.loop(0, has_more.select(1 + _NEIGHBOURS, 1)):
                f.call((_drain,), other.value, scratch)
                other.value = _read(other.value + _NEXT).to(PTR)
        _pause(f)
        spins.value += 1
        with f.when(spins.value > _read(seat + _OWNER).equals(0).select(_IDLE_SPINS, _HIRED_SPINS)):
            spins.value, must_wait = 0, f.variable(1)
            _change("xchg", seat + _ASLEEP, 1)
            with f.when(_has_parts(_read(seat + _RANGE))):  # whoever clears the mark releases the lock
                must_wait.value = 1 - _change("xchg", seat + _ASLEEP, 0)
            with f.when(must_wait.value.equals(1)):
                acquire, lock = f.load(pool + _ACQUIRE, PTR), f.load(seat + _LOCK, PTR)
                with f.when(f.call_address(acquire.name, I32, lock, f.value(1, I32)).equals(0)):
                    f.leave()


def _resize(f: Function) -> None:
    """Hire or dismiss helpers, in a ring behind the caller's seat. Returns how many threads that makes."""
    own, present, wanted = f.parameters(PTR, I64, I64)
    pool, count = f.load(own + _POOL, PTR), f.variable(present)
    with f.loop(wanted, present):
        seat = f.load(own + _NEXT, PTR)
        _publish(own + _NEXT, f.load(seat + _NEXT, I64))
        _publish(seat + _NEXT, seat.to(I64))
        _publish(seat + _OWNER, 0)
        count.value -= 1
    helpers = _read(pool + _HELPERS)
    with f.loop(0, (count.value < wanted).select(helpers, 0)) as at:
        seat = pool + (f.load(pool + _CORES, I64) + helpers - at) * _SEAT
        with f.when((count.value < wanted) & _read(seat + _OWNER).equals(0)), f.when(_take_if_free(seat, own)):
            _publish(seat + _NEXT, f.load(own + _NEXT, I64))
            _publish(own + _NEXT, seat.to(I64))
            count.value += 1
    f.leave(count.value)


def _share_round(f: Function) -> None:
    own, threads, launch, bases, scratch, number = f.parameters(PTR, I64, PTR, PTR, PTR, I64)
    pool, most = f.load(own + _POOL, PTR), f.load(launch + _MOST_PARTS, I64)
    threads = threads.at_most(most)
    parts, seat = threads * (most // threads).at_most(_PARTS_OF_A_THREAD), f.variable(own, PTR)
    each = parts // threads

    def seats() -> Iterator[tuple[Value, Value]]:
        seat.value = own
        with f.loop(0, threads) as at:
            yield at, seat.value
            seat.value = f.load(seat.value + _NEXT, PTR)

    for at, here in seats():
        for field, value in {_LAUNCH: launch, _BASES: bases, _PARTS: parts, _THREADS: threads, _ROUND: number}.items():
            f.store(here + field, value)
        f.store(here + _DONE, 0)
        _publish(here + _RANGE, (at + 1) * each << 32 | at * each)
    f.statement("fence seq_cst")
    for _, here in seats():
        with f.when(_read(here + _ASLEEP).equals(1)), f.when(_change("xchg", here + _ASLEEP, 0).equals(1)):
            f.call_address(f.load(pool + _RELEASE, PTR).name, VOID, f.load(here + _LOCK, PTR))
    for _, here in seats():
        f.call((_drain,), here, scratch)
    spins = f.variable(0)
    for _, here in seats():
        with f.forever() as leave_if:
            leave_if(_read(here + _DONE).equals(each))
            _pause(f)
            spins.value += 1
            with f.when(spins.value > _PATIENT_SPINS):  # the helper may be waiting for this very core
                f.call_address(f.load(pool + _YIELD, PTR).name, I32)


def _leave_unless_it_fits(array: Value, wanted: Value) -> None:
    """It must be a plain, contiguous array of the wanted type, with at least so many elements."""
    f = array.f
    with f.when(f.load(array + _TYPE, I64).differs(id(np.ndarray))):
        f.leave(WRONG_ARRAY)
    dtype, size = f.load(array + _DTYPE, PTR), f.variable(1)
    with f.loop(0, f.load(array + _RANK, I32).to(I64)) as axis:
        size.value *= f.load(f.load(array + _SIZES, PTR) + axis * 8, I64)
    is_wrong = f.load(dtype + _TYPE_NUMBER, I32).to(I64).differs(f.load(wanted, I64)) | (
        size.value < f.load(wanted + 8, I64)
    )
    is_wrong |= f.load(dtype + _BYTE_ORDER, I8).equals(ord(">")) | (f.load(array + _FLAGS, I32) & _C_CONTIGUOUS).equals(
        0
    )
    with f.when(is_wrong):
        f.leave(WRONG_ARRAY)


def _call(f: Function) -> None:
    """It takes a tuple of arrays: the schedule, the workspace, and the inputs and outputs."""
    (arrays,) = f.parameters(PTR)

    def array(at: Operand) -> Value:
        return f.load(arrays + (at * 8 + _TUPLE_ITEMS), PTR)

    schedule, workspace = (f.load(array(at) + _ARRAY_DATA, PTR) for at in (0, WORKSPACE))
    f.store(bases := workspace + _ADDRESSES, 0)
    with f.loop(1, f.load(schedule + _ARRAY_COUNT, I64) + 1) as at:
        _leave_unless_it_fits(array(at), schedule + (_ARRAYS + (at - 1) * 16))
        f.store(bases + at * 8, f.load(array(at) + _ARRAY_DATA, PTR))
    f.leave(f.call((run_launches,), schedule, workspace))


def run_launches(f: Function) -> None:
    """The workspace already has each array's address."""
    schedule, workspace = f.parameters(PTR, PTR)
    bases, scratch = workspace + _ADDRESSES, workspace + (_ADDRESSES + 8 * MOST_ARRAYS)
    pool, count = f.load(schedule + _ITS_POOL, PTR), f.load(schedule + _ARRAY_COUNT, I64)
    f.store(workspace, 0)
    most_threads, cores = f.load(schedule + _MOST_THREADS, I64), f.load(pool + _CORES, I64)
    own, threads, launch = f.variable(0), f.variable(1), f.variable(schedule + (_ARRAYS + count * 16), PTR)
    with f.when(most_threads > 1):
        _change("add", pool + _CALLERS, 1)
        with f.loop(1, cores + 1) as at:
            seat = pool + at * _SEAT
            with f.when(own.value.equals(0)), f.when(_take_if_free(seat, seat)):
                own.value = seat.to(I64)
    with f.loop(0, f.load(schedule + _LAUNCH_COUNT, I64)):
        is_shared = own.value.differs(0) & (f.load(launch.value + _MOST_PARTS, I64) > 1)
        with f.when(is_shared):  # callers divide the cores between them
            wanted = (cores // _read(pool + _CALLERS)).at_least(1).at_most(most_threads)
            with f.when(wanted.differs(threads.value)):
                threads.value = f.call((_resize,), own.value.to(PTR), threads.value, wanted)
        is_shared &= threads.value > 1
        with f.loop(0, f.load(launch.value + _ROUNDS, I64)) as number:
            with f.when(is_shared):
                f.call((_share_round,), own.value.to(PTR), threads.value, launch.value, bases, scratch, number)
            with f.when(~is_shared):
                alone = (f.value(each, I64) for each in (0, 1, 1, number))
                f.call_address(f.load(launch.value, PTR).name, I64, launch.value + _ARGUMENTS, bases, scratch, *alone)
        launch.value += f.load(launch.value + _LAUNCH_BYTES, I64)
    with f.when(own.value.differs(0)):
        f.call((_resize,), own.value.to(PTR), threads.value, 1)
        _publish(own.value.to(PTR) + _OWNER, 0)
    with f.when(most_threads > 1):
        _change("sub", pool + _CALLERS, 1)
    f.leave(f.load(workspace, I64))


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + 256, np.uint8)
    return memory[-memory.ctypes.data % 256 :][:size]


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Pool:
    """One for the process. It uses Python's own threads and locks, which need no GIL and exist on every system."""

    def __init__(self, target: InstructionSet, cores: int) -> None:
        call, self._help = jit.addresses(target, [(_call,), (help_out,)])
        self.call: Callable[[tuple[np.ndarray, ...]], int] = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.py_object)(call)
        self.cores, self._words = cores, aligned_bytes(2 * cores * _SEAT).view(np.int64).reshape(-1, _SEAT // 8)
        self.address, self._scratch = self._words.ctypes.data, list[np.ndarray]()
        self._empty()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # its threads outlive the interpreter's objects
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._empty)

    def _empty(self) -> None:
        api, words, self._lock = ctypes.pythonapi, self._words, threading.Lock()
        give_way = ctypes.windll.kernel32.SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield  # type: ignore[attr-defined,unused-ignore]
        words[:] = 0
        words[0, _CORES // 8] = self.cores
        words[0, _ACQUIRE // 8 : _YIELD // 8 + 1] = [
            *map(_address, (api.PyThread_acquire_lock, api.PyThread_release_lock, give_way))
        ]
        words[1:, _NEXT // 8] = self.address + _SEAT * np.arange(1, len(words))
        words[1:, _POOL // 8] = self.address

    def start(self, threads: int) -> None:
        """Have helpers for a call on so many threads."""
        word, api = ctypes.c_void_p, ctypes.pythonapi
        with self._lock:
            for number in range(int(self._words[0, _HELPERS // 8]) + 1, min(threads, self.cores)):
                if not (lock := ctypes.PYFUNCTYPE(word)(("PyThread_allocate_lock", api))()):
                    return
                ctypes.PYFUNCTYPE(ctypes.c_int, word, ctypes.c_int)(("PyThread_acquire_lock", api))(lock, 1)
                self._scratch.append(aligned_bytes(SCRATCH_BYTES))
                seat = self._words[self.cores + number]
                seat[_LOCK // 8], seat[_SCRATCH // 8] = lock, self._scratch[-1].ctypes.data
                begin = ctypes.PYFUNCTYPE(ctypes.c_long, word, word)(("PyThread_start_new_thread", api))
                if begin(self._help, seat.ctypes.data) == -1:  # calls then run on the threads that there are
                    return
                self._words[0, _HELPERS // 8] = number


def schedule_header(launches: int, threads: int, pool: int, arrays: list[tuple[str, int]]) -> list[int]:
    """`arrays` has the type and size of the workspace, each input and each output."""
    described = [word for dtype, size in arrays for word in (np.dtype(dtype).num, size)]
    return [launches, threads, len(arrays), pool, *described]


def launch_header(kernel: int, parts: int, rounds: int, arguments: int) -> list[int]:
    return [kernel, parts, rounds, _ARGUMENTS + 16 * arguments]


@functools.cache
def pool() -> Pool:
    return Pool(available()[0], usable_cores())
