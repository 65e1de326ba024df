"""A plan on disk: a folder with a versioned plan.json. docs/plans.md gives the format."""

import json
import os
import platform
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from hotlap import __version__
from hotlap.errors import InputError, brief
from hotlap.files import file_digest, json_digest, replacing_folder, write_json
from hotlap.hardware.cpu import cpu_info
from hotlap.model.signature import Signature
from hotlap.plans.route import Route
from hotlap.runtimes import installed_version

FORMAT = "hotlap-plan"
FORMAT_VERSION = 1
MANIFEST = "plan.json"
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def this_machine() -> dict[str, Any]:
    """Everything here that a plan's speed or answers depend on."""
    cpu = cpu_info()
    return {
        "cpu": cpu.name,
        "arch": cpu.arch,
        "cores": cpu.cores,
        "features": list(cpu.features),
        "system": platform.system(),
        "runtimes": {name: installed_version(name) for name in ("onnxruntime", "openvino", "nncf", "onnx")},
        "hotlap": __version__,
    }


@dataclass(frozen=True)
class Plan:
    folder: Path
    signature: Signature
    routes: list[Route]
    """A call takes the first that accepts it. The last is the source at its own precision, and accepts all."""
    kind: str = "onnx"
    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each file, by its path in the folder."""
    machine: dict[str, Any] = field(default_factory=dict)
    probes: dict[str, Any] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """What a kind other than "onnx" needs."""

    def checked_path(self, name: str) -> Path:
        """A file's path, once it and the files in its folder are known to be as they were written."""
        group = PurePosixPath(name).parts[0]
        for other in self.files:
            if PurePosixPath(other).parts[0] == group:
                self._check(other)
        return self.folder / name

    def _check(self, name: str) -> None:
        path = self.folder / name
        if not path.is_file() or file_digest(path) != self.files[name]:
            state = "has changed" if path.exists() else "is missing"
            raise InputError(f"The plan {self.folder} is damaged: {name} {state}. Copy it again, or tune again.")

    def is_whole(self) -> bool:
        try:
            for name in self.files:
                self._check(name)
        except InputError:
            return False
        return True

    def write_manifest(self) -> None:
        content = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "signature": self.signature.to_json(),
            "routes": [route.to_json() for route in self.routes],
            **{part: getattr(self, part) for part in ("files", "machine", "probes", "report", "extra")},
        }
        write_json(self.folder / MANIFEST, {**content, "checksum": json_digest(content)})

    def copy_to(self, destination: Path, *, link: bool = False) -> "Plan":
        """Write the plan elsewhere, atomically. `link` shares the files' storage, which only the cache may do."""
        destination = check_destination(destination)
        if destination == self.folder.resolve():
            return self
        with replacing_folder(destination) as scratch:
            for name in self.files:
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (_link if link else shutil.copyfile)(self.folder / name, scratch / name)
            copy = replace(self, folder=scratch)
            if not link and not copy.is_whole():
                raise InputError(f"The plan {self.folder} is damaged, so it was not copied. Tune again.")
            copy.write_manifest()
        return replace(self, folder=destination)


def _link(origin: Path, target: Path) -> None:
    try:
        os.link(origin, target)
    except OSError:
        shutil.copyfile(origin, target)


def is_plan(path: Path) -> bool:
    """Whether a path is meant as a plan, whole or not."""
    return (path / MANIFEST).is_file() or (path.is_dir() and path.suffix == ".lap")


def read_plan(folder: Path) -> Plan:
    document = _read_manifest(folder)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} is a version {version} plan, and this hotlap reads up to {FORMAT_VERSION}. Upgrade hotlap."
        )
    if document.pop("checksum", None) != json_digest(document):
        raise InputError(f"{folder / MANIFEST} was edited or damaged, so its checks no longer hold. Tune again.")
    try:
        plan = Plan(
            folder,
            Signature.from_json(document["signature"]),
            [Route.from_json(route) for route in document["routes"]],
            **{part: document[part] for part in ("kind", "files", "machine", "probes", "report", "extra")},
        )
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is not a valid plan ({brief(error)}).") from error
    for name in [*plan.files, *(route.model for route in plan.routes if route.model)]:
        if (
            name not in plan.files
            or PurePosixPath(name).is_absolute()
            or {"..", ""} & set(name.split("/"))
            or "\\" in name
            or ":" in name
        ):
            raise InputError(f"The plan {folder} names a file that is not its own: {name}")
        if not (folder / name).is_file():
            raise InputError(f"The plan {folder} is damaged: {name} is missing. Copy it again, or tune again.")
    return plan


def _read_manifest(folder: Path) -> dict[str, Any]:
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{folder} is not a plan: it has no {MANIFEST}.") from None
    except ValueError as error:
        raise InputError(f"{folder / MANIFEST} is cut off or damaged ({brief(error)}). Tune again.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{folder / MANIFEST} is not a hotlap plan.")
    return document


def check_destination(path: Path) -> Path:
    """The resolved path, if a plan may be written there: nothing is replaced but an earlier plan."""
    path = path.expanduser().resolve()
    if not path.exists():
        parent = next(parent for parent in path.parents if parent.exists())
        if not parent.is_dir() or not os.access(parent, os.W_OK):
            raise InputError(f"Cannot write {path}: {parent} is not a folder that can be written to.")
        return path
    present = {file.relative_to(path).as_posix() for file in path.rglob("*") if not file.is_dir()}
    if path.is_dir() and not any(path.iterdir()):
        return path
    try:
        own = {MANIFEST, *_read_manifest(path).get("files", ())}
    except InputError:
        raise InputError(f"{path} exists and is not a plan, so it was left alone. Choose another name.") from None
    if others := sorted(name for name in present - own if PurePosixPath(name).name not in _DESKTOP_LITTER):
        raise InputError(
            f"The plan {path} also holds {others[0]}, which would be lost. Move it, or choose another name."
        )
    return path
