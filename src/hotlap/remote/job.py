"""A piece of work for a target's Python: its files, hotlap's own code, and the answer that comes back."""

import contextlib
import json
import logging
import re
import zipfile
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from shlex import quote
from typing import Any

from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError, DeviceError, HotlapError, InputError
from hotlap.remote.client import last_words
from hotlap.remote.target import Remote
from hotlap.remote.workspace import Workspace, shell_path
from hotlap.system.files import file_digest

log = logging.getLogger("hotlap")

CODE = "hotlap.zip"
EVENT = "hotlap-event "
FEEDS, OUTPUTS, BASELINE, REFERENCE = "feeds.bin", "outputs.bin", "baseline.json", "reference.bin"
RESULTS = "outputs.npz"
TRUSTED = "trusted"
"""The job's record of the user's own code, for the plans that it carries."""
RUNTIME = ("numpy", "onnx", "onnx-ir", "onnxruntime", "ml-dtypes", "psutil", "filelock", "rich")
"""What the target must have. Without OpenVINO, its recipes are reported as unavailable."""
_IF_PRESENT = [("openvino_telemetry", "openvino-telemetry", "2026.5")]
"""OpenVINO brings it, and earlier ones report every import with no way to opt out."""


@dataclass
class Job:
    task: str
    """One of those in api/agent.py."""
    arguments: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    packages: tuple[str, ...] = RUNTIME
    seconds: float = 3600.0
    names: dict[str, str] = field(default_factory=dict)
    """What the user calls each shipped path, for messages."""
    models: list[str] = field(default_factory=list)
    """The files that may stay on the target for the next run."""

    def add_device(self, request: DeviceRequest) -> None:
        """The cache and the VitisAI configuration are this machine's; the rest describes the target."""
        config = request.choice.vai_config
        if config:
            self.files["vai-config.json"] = Path(config)
        self.arguments["request"] = {
            **asdict(request),
            "options": dict(request.choice.options),
            "cache_dir": None,
            "cache_path": request.cache_path and str(request.cache_path),
            "vai_config": config and "vai-config.json",
        }

    def packed(self, scratch: Path) -> dict[str, Path]:
        """Every file that the target needs."""
        needs = [(package.replace("-", "_"), package, _least_version(package)) for package in self.packages]
        description = {"task": self.task, "arguments": self.arguments, "needs": needs, "names": self.names}
        (scratch / "job.json").write_text(json.dumps({**description, "if_present": _IF_PRESENT}))
        return {**self.files, "job.json": scratch / "job.json", CODE: _pack_code(scratch / CODE)}


@dataclass(frozen=True)
class Answer:
    document: dict[str, Any]
    folder: Path
    """What else the job wrote."""


def perform(job: Job, workspace: Workspace, remote: Remote, progress: Any = None) -> Answer:
    """`progress` is a search's `Progress`."""
    return start(send(job, workspace, remote), job, workspace, remote, progress)


def send(job: Job, workspace: Workspace, remote: Remote) -> str:
    """Upload a job. Returns the script that starts it."""
    python = _find_python(job, workspace, remote)
    files = job.packed(workspace.scratch)
    workspace.put(files, keep=[CODE, *job.models])
    store = workspace.store
    return f"exec {quote(python)} {CODE} {store}/code-{file_digest(files[CODE])[:24]} {store}/searches"


def start(script: str, job: Job, workspace: Workspace, remote: Remote, progress: Any = None) -> Answer:
    reply = workspace.run(
        script, doing=f"hotlap {job.task}", timeout=remote.timeout or job.seconds, on_line=lambda x: relay(x, progress)
    )
    try:
        if reply.status:
            raise died(workspace.address, reply.status, reply.lines)
        return read_answer(workspace.get("out"), workspace.address)
    except DeviceError as error:
        raise workspace.blaming_the_disk(error) from None


def _find_python(job: Job, workspace: Workspace, remote: Remote) -> str:
    """Its absolute path, found before anything is uploaded. A relative one starts at the home folder."""
    if "executorch" in job.packages and remote.scheme != "ssh" and not remote.python:
        raise InputError(f"A .pte runs on {workspace.address} through a runner. Give one with --runner PATH.")
    python = remote.python or "python3"
    path = shell_path(python) if "/" in python else f"$(command -v -- {quote(python)})"
    script = f'cd; python={path}; [ -f "$python" ] && [ -x "$python" ] && printf "python:%s\\n" "$python"'
    for line in workspace.run(script, doing="Looking for Python").lines:
        if found := line.partition("python:")[2]:
            return found
    phone = " For a phone, export a .pte and give --runner." if remote.scheme != "ssh" else ""
    raise DeviceError(f"{workspace.address} has no Python at '{python}'. Name one with --remote-python.{phone}")


def relay(line: str, progress: Any) -> None:
    """Pass on one of the agent's events."""
    with contextlib.suppress(ValueError):
        event, _ = json.JSONDecoder().raw_decode(line.partition(EVENT)[2])
        if event["kind"] == "log":
            log.warning("%s", event["value"])
        elif progress and event["kind"] in ("stage", "budget", "trial"):
            getattr(progress, event["kind"])(event["value"])


def died(where: str, status: int, lines: list[str]) -> DeviceError:
    how = "was killed, as when memory runs out" if status in (137, -9) else f"ended with exit status {status}"
    said = last_words((line for line in lines if EVENT not in line), 2)
    return DeviceError(f"hotlap's Python process on {where} {how}{f': {said}' if said else ''}.")


def read_answer(folder: Path, where: str) -> Answer:
    try:
        result = json.loads((folder / "result.json").read_bytes())
    except (OSError, ValueError) as error:
        raise DeviceError(f"The answer from {where} is missing or cut off.") from error
    if "failure" not in result:
        return Answer(result["document"], folder)
    kinds: dict[int, type[HotlapError]] = {kind.exit_status: kind for kind in (CheckError, InputError)}
    failure = kinds.get(result["exit_status"], DeviceError)(f"On {where}: {result['failure']}")
    failure.add_note(result.get("traceback", ""))
    raise failure


def _least_version(package: str) -> str:
    with contextlib.suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("hotlap") or ():
            if found := re.match(rf"{package}\s*>=\s*([\d.]+)", requirement):
                return found[1]
    return ""


def _pack_code(path: Path) -> Path:
    """The same bytes for the same code, so that a target receives it once."""
    package = Path(__file__).parent.parent
    files = [file for file in sorted(package.rglob("*")) if "__pycache__" not in file.parts and file.is_file()]
    members = {f"hotlap/{file.relative_to(package).as_posix()}": file for file in files}
    with zipfile.ZipFile(path, "w") as archive:
        for name, file in {"__main__.py": package / "remote" / "boot.py", **members}.items():
            archive.writestr(zipfile.ZipInfo(name), file.read_bytes())
    return path
