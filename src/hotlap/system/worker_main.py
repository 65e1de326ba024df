"""The worker's side: answer calls from the parent, and end when it does."""

import contextlib
import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from pathlib import Path
from typing import IO, Any

from hotlap.errors import DeviceError, HotlapError, brief
from hotlap.system.runtimes import switch_telemetry_off


def main() -> None:
    switch_telemetry_off()  # a user's module may import a runtime before hotlap does
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # runtimes print, and that must not reach the reply pipe
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self/oom_score_adj").write_text("1000")
    inbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests, inbox), daemon=True).start()
    hosted: Any = None
    while True:
        try:
            method, arguments = pickle.loads(inbox.get())
            if method:
                reply = pickle.dumps(("returned", getattr(hosted, method)(*arguments)), pickle.HIGHEST_PROTOCOL)
            else:
                hosted = arguments[0](*arguments[1:])
                reply = pickle.dumps(("returned", None))
        except Exception as error:
            reply = pickle.dumps(("raised", describe_failure(error)))
        replies.write(reply)
        replies.flush()
        del reply


def _listen(requests: IO[bytes], inbox: "queue.SimpleQueue[bytes]") -> None:
    while size := int.from_bytes(requests.read(8), "little"):
        inbox.put(requests.read(size))
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # with the compilers that it started
    os._exit(0)


def describe_failure(error: Exception) -> tuple[str, str, BaseException]:
    """A WorkerError's arguments. Only errors that are sure to unpickle travel as themselves."""
    message = "ran out of memory" if isinstance(error, MemoryError) else brief(error)
    cause = error if isinstance(error, HotlapError) or type(error) in (OSError, PermissionError) else Exception(message)
    cause.add_note("In the worker:\n" + traceback.format_exc())
    return message, "unavailable" if isinstance(error, DeviceError) else "failed", cause


if __name__ == "__main__":
    main()
