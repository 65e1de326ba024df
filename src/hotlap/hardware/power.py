"""Run a block in one of a Ryzen AI NPU's power modes. The mode outlives the process, so it is always put back."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hotlap.errors import DeviceError, InputError
from hotlap.hardware import xrt
from hotlap.system.settings import setting

POWER_MODES = ("default", "powersaver", "balanced", "performance", "turbo")
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]

log = logging.getLogger("hotlap")


@contextmanager
def power_mode(mode: str | None = None) -> Iterator[str | None]:
    """Set `mode` (or HOTLAP_PMODE), check that it took, and yield it. With neither, do nothing.

    Enter this before creating a session: some drivers refuse turbo while the NPU is in use.
    """
    mode = (mode or setting("pmode") or "").lower()
    if not mode:
        yield None
        return
    if mode not in POWER_MODES:
        raise InputError(f"There is no power mode {mode!r}. Choose from {', '.join(POWER_MODES)}.")
    before = xrt.read_mode()
    if before == mode:
        yield mode
        return
    if before not in POWER_MODES:
        raise DeviceError(f"The NPU's power mode is {before!r}, which could not be restored. Leave out --pmode.")
    fatal = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    with _handling(fatal, _exit):
        try:
            _set(mode)
            yield mode
        finally:
            with _handling([signal.SIGINT, *fatal], signal.SIG_IGN):
                _restore(before)


def _set(mode: str) -> None:
    xrt.write_mode(mode)
    if (now := xrt.read_mode()) != mode:
        advice = " Turbo needs mains power." if mode == "turbo" else ""
        raise DeviceError(f"The NPU stayed in power mode {now!r} after xrt-smi set {mode!r}.{advice}")


def _restore(mode: str) -> None:
    """A failure here is logged, so that it hides neither a result nor an earlier error."""
    try:
        _set(mode)
    except DeviceError as error:
        try:
            if xrt.read_mode() == mode:  # setting it had failed too, so nothing changed
                return
        except DeviceError:
            pass
        log.warning("The NPU's power mode was not restored. %s Run: xrt-smi configure --pmode %s", error, mode)


def _exit(number: int, _frame: object) -> None:
    raise SystemExit(128 + number)


@contextmanager
def _handling(numbers: list[Any], handler: Callable[[int, Any], None] | signal.Handlers) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if allowed}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, signal.SIG_DFL if earlier is None else earlier)
