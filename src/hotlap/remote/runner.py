"""Running a .pte on a device through executor_runner or Samsung's enn_executor_runner.

The two share almost no flag, and both exit 0 on made-up inputs or unwritten outputs. So every call has a fresh
folder, and the outputs' count and sizes are checked against the program.
"""

import itertools
import re
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from shlex import join
from typing import Any

from hotlap.errors import DeviceError, InputError
from hotlap.model.executorch.program import Program, Tensor
from hotlap.model.signature import Feed
from hotlap.remote.client import last_words
from hotlap.remote.runner_logs import Timings, enn_timings, generic_timings
from hotlap.remote.target import Remote, tell
from hotlap.remote.workspace import Workspace

DEFAULT_SECONDS = 300.0
_BATCH_BYTES = 128 << 20
_BATCH_CALLS = 256
_MOST_SIGNALS = 64
_ADVICE = {
    "unknown command line flag": "Is it too old, or of the other kind (--runner-kind)? Files need ExecuTorch 1.0, "
    "and timing with the enn runner 1.2",
    "libenn_public_api": "The enn runner starts only on a device with Samsung's NPU",
    "Missing operator|0x14": "It was built without an operator that the program needs",
    "0x23|0x30": "Build it from the release of ExecuTorch that exported the program, or the next",
    "0x21": "The device ran out of memory",
}


class BackendMissing(DeviceError):
    pass


class DeviceRunner:
    def __init__(self, workspace: Workspace, remote: Remote) -> None:
        assert remote.runner
        self._workspace, self._name, self._enn = workspace, remote.runner.name, remote.runner_kind == "enn"
        self._timeout = remote.timeout or DEFAULT_SECONDS
        # Names of our own making: the runners split their file lists at commas and spaces.
        self._command = "./enn_executor_runner" if self._enn else "./executor_runner"
        self._programs: dict[Path, str] = {}
        self._numbers = itertools.count()
        workspace.put({self._command[2:]: remote.runner}, keep=[self._command[2:]])

    def check(self, program: Program) -> None:
        """Raise if this kind of runner cannot run the program."""
        if not self._enn:
            return
        if "XnnpackBackend" in program.delegates:
            raise BackendMissing(
                f"{self._name} has no XNNPACK, which {program.path.name} needs. Use executor_runner, or export for "
                "the enn or portable backend."
            )
        if not program.method_is_first or not all(isinstance(x, Tensor) for x in program.inputs + program.outputs):
            raise InputError(f"{self._name} runs only a first method whose inputs and outputs are all tensors.")

    def outputs(self, program: Program, feeds: Sequence[Feed]) -> list[list[Any]]:
        """Each valid feed's outputs, in the program's order."""
        results: list[list[Any]] = []
        for part in _batches(program, feeds):
            batch = self._stage(program, part)
            for call in range(len(part)):
                self._execute(program, batch, call, [])
                if len(feeds) > 1 and (len(results) + call + 1) % 50 == 0:
                    tell(f"Ran {len(results) + call + 1:,} of {len(feeds):,} calls")
            copy = self._workspace.get(f"{batch}/out")
            try:
                results += [self._read(program, copy / str(call)) for call in range(len(part))]
            except DeviceError as error:
                raise self._workspace.blaming_the_disk(error) from None
            shutil.rmtree(copy)
            if len(results) < len(feeds):
                self._workspace.run(f"rm -rf {batch}", doing="Clearing up")
        return results

    def timings(self, program: Program, feed: Feed, count: int, warm_up: int) -> Timings:
        flags = ["--num_executions", str(count + (0 if self._enn else warm_up))]
        flags += ["--warm_up", str(warm_up), "--dump_statistics"] if self._enn else []
        log = self._execute(program, self._stage(program, [feed]), 0, flags, timed=True)
        found = enn_timings(log) if self._enn else generic_timings(log, count, warm_up)
        if found is None or found.mean <= 0:
            raise DeviceError(
                f"{self._name} ran, but logged no timings. Build it with -DEXECUTORCH_ENABLE_LOGGING=ON: a release "
                "build logs nothing."
            )
        return found

    def send(self, program: Program) -> None:
        """Upload the program, if it is new."""
        self.check(program)
        if program.path not in self._programs:
            name = f"model{len(self._programs) or ''}.pte"
            self._workspace.put({name: program.path}, keep=[name])
            self._programs[program.path] = name

    def _stage(self, program: Program, feeds: Sequence[Feed]) -> str:
        """Upload the program and these calls' inputs. Returns their fresh folder."""
        self.send(program)
        workspace, batch = self._workspace, f"calls{next(self._numbers)}"
        folder, files = workspace.scratch / batch, {}
        folder.mkdir()
        for call, feed in enumerate(feeds):
            for index, content in enumerate(program.raw_inputs(feed)):
                file = files[f"{batch}/{call}/input_{index}.bin"] = folder / f"{call}-{index}"
                file.write_bytes(content)
        workspace.put(files)
        shutil.rmtree(folder)
        return batch

    def _execute(self, program: Program, batch: str, call: int, flags: list[str], timed: bool = False) -> str:
        """Returns the lines of its log that hold a time."""
        inputs = [f"{batch}/{call}/input_{index}.bin" for index in range(len(program.inputs))]
        model, out = self._programs[program.path], f"{batch}/out/{call}"
        if self._enn:
            flags = ["--model", model, "--input", " ".join(inputs), "--output_path", out, *flags]
        else:
            flags = ["--model_path", model, "--inputs", ",".join(inputs), "--output_file", f"{out}/output", *flags]
            flags += [] if program.method_is_first else ["--method_name", program.method]
        script = (
            f"rm -f statistics.txt; mkdir -p {out} && chmod +x {self._command} || exit; ulimit -c 0\n"
            f"{join([self._command, *flags])} &\n"
            f"runner=$!; wait $runner; status=$?\n"
            f"if [ $status != 0 ] || {'true' if timed else 'false'}; then\n"
            # A build with ExecuTorch's Android preset logs there, and not to stderr.
            "  command -v logcat >/dev/null && logcat -d --pid=$runner -s ExecuTorch 2>/dev/null\n"
            "  cat statistics.txt 2>/dev/null\n"
            "fi; exit $status"
        )
        timing_lines: list[str] = []

        def on_line(line: str) -> None:
            if timed and len(line) < 400 and (" ms" in line or re.match(r"\w+: \d", line)):
                timing_lines.append(line)

        reply = self._workspace.run(script, doing=self._name, timeout=self._timeout, on_line=on_line)
        if reply.status:
            failure = self._failure(program, reply.status, reply.lines)
            raise failure if isinstance(failure, BackendMissing) else self._workspace.blaming_the_disk(failure)
        return "\n".join(timing_lines)

    def _failure(self, program: Program, status: int, lines: list[str]) -> DeviceError:
        where, log = f"{self._name} on {self._workspace.address}", "\n".join(lines)
        if missing := re.search(r"Backend (\w+) is not registered", log):
            return BackendMissing(f"{where} was built without {missing[1]}, which {program.path.name} needs.")
        how = f"failed with exit status {status}"
        advice = next((advice for sign, advice in _ADVICE.items() if re.search(sign, log)), None)
        if status in (126, 127):
            how = "could not start"
            advice = advice or "Is it built for the device's CPU, and may programs run from --remote-dir?"
        elif 128 < status <= 128 + _MOST_SIGNALS:
            how = f"crashed ({'SIGABRT' if status == 134 else f'signal {status - 128}'}, exit status {status})"
        said = last_words(line for line in lines if not line.startswith("Output")) or "it printed nothing"
        return DeviceError(f"{where} {how}: {said}." + (f" {advice}{'.' * (advice[-1] != '?')}" if advice else ""))

    def _read(self, program: Program, folder: Path) -> list[Any]:
        form = "output_{}.bin" if self._enn else "output-{}.bin"
        expected = {form.format(index): tensor for index, tensor in enumerate(program.outputs) if tensor}
        written = {file.name for file in folder.glob("*")}
        where = f"{self._name} on {self._workspace.address}"
        if written != expected.keys():
            odd = min(written ^ expected.keys())
            raise DeviceError(
                f"{where} wrote {len(written)} output file(s), and {program.path.name} has {len(expected)} output(s): "
                f"{odd} is {'not one of them' if odd in written else 'missing'}. Is it a stock runner of that kind "
                "(--runner-kind)?"
            )
        outputs = []
        for name, tensor in expected.items():
            content = (folder / name).read_bytes()
            if len(content) != tensor.byte_size:
                raise DeviceError(
                    f"{where} wrote {len(content):,} bytes for output '{tensor.name}', and its "
                    f"{tensor.spec.describe()} takes {tensor.byte_size:,}."
                )
            outputs.append(tensor.from_bytes(content))
        return outputs


def _batches(program: Program, feeds: Sequence[Feed]) -> Iterator[Sequence[Feed]]:
    size = sum(each.byte_size for each in program.inputs + program.outputs if isinstance(each, Tensor))
    step = max(1, min(_BATCH_CALLS, _BATCH_BYTES // max(1, size)))
    return (feeds[start : start + step] for start in range(0, len(feeds), step))


def device_of(program: Program) -> str:
    """The kind of device that its delegates run on."""
    kinds = {"EnnBackend": "npu", "QnnBackend": "npu", "NeuropilotBackend": "npu", "VulkanBackend": "gpu"}
    return next((kinds[name] for name in program.delegates if name in kinds), "cpu")
