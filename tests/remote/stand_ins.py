"""Stand-ins for what cannot be had: Samsung's devicefarm-cli, and ExecuTorch's two runner programs."""

import pickle
import shutil
import socketserver
import subprocess
import sys
import threading
import time

from remote.servers import HERE, lacking, write_script

# As ExecuTorch's CI uses the tool, and with the worst of what is not known: -E always exits 0, drops stderr,
# and takes only one plain line.
_FARM = """#!/bin/sh
[ ! -e "$0.unreserved" ] || { echo "[ERROR] No device is assigned"; exit 1; }
echo "[INFO] Connected"
case $1 in
  -E) [ $# = 2 ] || exit 2
      [ "$(printf %s "$2" | tr -d '\\n$\\042\\047')" = "$2" ] || exit 0
      PATH="${0%/*}:${0%/*}/system" sh -c "$2" 2>/dev/null | sh -c 'echo $$ >"$0.relay"; exec cat' "$0" ;;
  -U) [ $# = 3 ] && [ -f "$2" ] && [ -d "$3" ] && cp "$2" "$3/" || exit 1 ;;
  -D) [ $# = 3 ] && [ -d "$2" ] && mkdir -p "$3" && cp -R "$2" "$3/" || exit 1 ;;
  *) exit 2 ;;
esac
echo "[INFO] Done"
"""


def write_farm_tool(folder):
    """Its device has only Android's shell and tools, and whatever else is put in `folder`."""
    shell, toybox = shutil.which("mksh"), shutil.which("toybox")
    if not (shell and toybox):
        lacking("There is no mksh and toybox")
    (folder / "system").mkdir(parents=True)
    (folder / "system" / "sh").symlink_to(shell)
    for name in set(subprocess.check_output([toybox], text=True).split()) - {"sh"}:
        (folder / "system" / name).symlink_to(toybox)
    return write_script(folder / "devicefarm-cli", _FARM)


class Runtime(socketserver.UnixStreamServer):
    """The real ExecuTorch runtime, kept loaded for the stand-in runners: importing it takes seconds."""

    def __init__(self, folder):
        super().__init__(str(folder / "socket"), _Execution)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def runner(self, path, kind="generic", **quirks):
        """`quirks` are `runner_main.main`'s."""
        call = f"main({self.server_address!r}, {kind!r}, **{quirks!r})"
        return write_script(path, f"#!{sys.executable} -IS\n{(HERE / 'runner_main.py').read_text()}\n{call}\n")


class _Execution(socketserver.StreamRequestHandler):
    def handle(self):
        try:
            reply = _execute(*pickle.load(self.rfile))
        except Exception as error:
            reply = str(error)
        pickle.dump(reply, self.wfile)


def _execute(content, raw_inputs, count):
    import torch
    from executorch.runtime import Runtime

    types = {3: torch.int32, 4: torch.int64, 6: torch.float32, 11: torch.bool}
    program = Runtime.get().load_program(content)
    method = program.load_method(program._program.get_method_name(0))
    metas = [method.metadata.input_tensor_meta(at) for at in range(method.metadata.num_inputs())]
    if raw_inputs is None:
        inputs = [torch.ones(meta.sizes(), dtype=types[meta.dtype()]) for meta in metas]
    elif [len(raw) for raw in raw_inputs] != [meta.nbytes() for meta in metas]:
        raise ValueError("Could not prepare inputs: 0x12")
    else:
        inputs = [
            torch.frombuffer(bytearray(raw), dtype=types[meta.dtype()]).reshape(meta.sizes())
            for raw, meta in zip(raw_inputs, metas, strict=True)
        ]
    times = []
    for _ in range(count):
        start = time.perf_counter()
        outputs = method.execute(inputs)
        times.append((time.perf_counter() - start) * 1e3)
    return [output.numpy().tobytes() if torch.is_tensor(output) else None for output in outputs], times
