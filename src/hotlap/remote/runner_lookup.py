"""Finding an ExecuTorch runner that the caller did not name."""

import importlib.util
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hotlap.errors import InputError
from hotlap.model.executorch.program import read_program
from hotlap.remote.target import Remote, checked_runner, tell
from hotlap.sources.source import Source
from hotlap.system.settings import setting

_GENERIC, _ENN = "executor_runner", "enn_executor_runner"
_BUILD_FOLDERS = {_GENERIC: ("cmake-*", "build*"), _ENN: ("build*/examples/samsung", "build*/backends/samsung")}
_ANDROID_LOADER = b"/system/bin/linker"
_HEADER_BYTES = 4096


def with_runner(remote: Remote, models: Sequence[Source]) -> Remote:
    """The target, with a runner if the models are programs and one can be found."""
    if remote.runner or remote.scheme == "ray" or not all(map(_is_program, models)):
        return remote
    if remote.python not in (None, setting("remote_python")):  # a keyword wins over a variable
        return remote
    found: str | Path | None = setting("runner")
    # A board may have ExecuTorch in its Python, and nothing here tells which build would suit it.
    if not found and remote.scheme != "ssh" and not remote.python:
        found = _built_for_android(_suited_to(models), remote)
    if not found:
        return remote
    runner, kind = checked_runner(found, None)
    tell(f"Using the runner {runner}")
    return replace(remote, runner=runner, runner_kind=kind)


def _is_program(model: Source) -> bool:
    return (model.plan.kind if model.plan else model.kind) in ("program", "executorch")


def _suited_to(models: Sequence[Source]) -> tuple[str, ...]:
    """Samsung's runner alone has ENN, and it has no other backend."""
    files = [model.plan.checked_path(model.plan.routes[0].model) if model.plan else model.path for model in models]
    delegates = {name for file in files for name in read_program(file).delegates}
    return (_ENN,) if "EnnBackend" in delegates else (_GENERIC,) if delegates else (_GENERIC, _ENN)


def _built_for_android(names: Sequence[str], remote: Remote) -> Path:
    files = [file for name in names for file in _files_named(name) if os.access(file, os.R_OK) and file.is_file()]
    for file in files:
        with file.open("rb") as content:
            if _ANDROID_LOADER in content.read(_HEADER_BYTES):
                return file
    seen = f"{files[0]} is not built for Android" if files else "there is none on the PATH or in a build folder"
    raise InputError(
        f"A .pte runs on {remote} through a runner such as {names[0]}, and {seen}. "
        "Give one with --runner PATH, or set HOTLAP_RUNNER."
    )


def _files_named(name: str) -> Iterator[Path]:
    # Not shutil.which: a file for another system needs no execute bit here, and has no .exe.
    yield from (Path(folder, name) for folder in os.get_exec_path())
    for checkout in _checkouts():
        built = [file for folder in _BUILD_FOLDERS[name] for file in checkout.glob(f"{folder}/{name}")]
        yield from sorted(filter(Path.is_file, built), key=lambda file: -file.stat().st_mtime)


def _checkouts() -> Iterator[Path]:
    """Where ExecuTorch's source may be."""
    if root := os.environ.get("EXECUTORCH_ROOT"):
        yield Path(root)
    yield from (Path(), Path("executorch"))
    spec = importlib.util.find_spec("executorch")
    for package in map(Path, (spec and spec.submodule_search_locations) or ()):
        yield package.parent.parent if package.parent.name == "src" else package
