"""A plan on disk: a folder of files, and a manifest that says how to run them."""

import os
import platform
import shutil
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from hotlap.errors import InputError, brief
from hotlap.hardware.cpu import cpu_info
from hotlap.model.raw.preprocessing import SETTINGS_FILE, Preprocessing
from hotlap.model.signature import Signature
from hotlap.model.state import State
from hotlap.plans import confinement, manifest, shared_weights
from hotlap.plans.manifest import MANIFEST
from hotlap.plans.privacy import without_samples
from hotlap.plans.route import Route
from hotlap.plans.shared_weights import SharedFile
from hotlap.system.files import file_digest, flush_to_disk, link_or_copy, replacing_folder
from hotlap.system.permissions import ANYONE, readers_of
from hotlap.system.pinned import PinnedFiles
from hotlap.system.runtimes import installed_version
from hotlap.version import __version__

T = TypeVar("T")

_PLAIN_PARTS = ("kind", "files", "shared", "machine", "probes", "report", "extra")
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


class DamagedPlan(InputError):
    """A plan's files are not those that its manifest describes."""


def this_machine() -> dict[str, Any]:
    """Everything here that a plan's speed or answers depend on."""
    cpu = cpu_info()
    return {
        "cpu": cpu.name,
        "arch": cpu.arch,
        "cores": cpu.cores,
        "features": list(cpu.features),
        "system": platform.system(),
        "runtimes": {name: installed_version(name) for name in ("onnxruntime", "openvino", "llvmlite", "onnx")},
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
    """The SHA-256 of each stored file, by its path in the folder."""
    machine: dict[str, Any] = field(default_factory=dict)
    probes: dict[str, Any] = field(default_factory=dict)
    report: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)
    """What a kind other than "onnx" needs."""
    shared: dict[str, SharedFile] = field(default_factory=dict)
    """The weights files that are not in the folder, and that `use` puts together from pieces of the stored ones."""
    state: State = field(default_factory=State)
    """The outputs that were checked as the next call's inputs."""
    readers: int = field(default=ANYONE, compare=False, repr=False)
    """Who may read its source, and so its copies, as mode bits."""
    held: PinnedFiles = field(default_factory=PinnedFiles, compare=False, repr=False)
    stored: "Plan | None" = field(default=None, compare=False, repr=False)
    """The plan as it was read, once it has been opened to serve calls. Opening may have left out some of its routes."""
    attached: Preprocessing | None = field(default=None, compare=False, repr=False)
    """Preprocessing that is not yet among its files, and that a copy gets."""

    def attach(self, preprocessing: Preprocessing | None) -> None:
        """In place, for a plan that a new model already holds."""
        object.__setattr__(self, "attached", preprocessing)

    @cached_property
    def preprocessing(self) -> Preprocessing | None:
        def content_of(name: str) -> bytes:
            if name not in self.files:
                raise confinement.not_its_own(self.folder, name)
            return self.use(name, Path.read_bytes)

        return self.attached or (Preprocessing.read(content_of) if SETTINGS_FILE in self.files else None)

    @property
    def finite_inputs(self) -> list[str]:
        """Those of a module in which its exports could lose a NaN."""
        return [name for at, name in enumerate(self.signature.input_names) if at in self.extra.get("finite_inputs", ())]

    def hold(self) -> "Plan":
        """From now on, the plan outlives its folder."""
        self.held.hold(self.folder, self.files)
        return self

    def files_beside(self, name: str) -> list[str]:
        return _beside(name, self.files)

    def shared_beside(self, name: str) -> list[str]:
        return _beside(name, self.shared)

    def use(self, name: str, function: Callable[[Path], T], *, lasting: bool = False) -> T:
        """Call `function` with a file's path, once it and the files in its folder are known to be as they were written.

        This is the only way to a route's weights. The path may be gone after the call or, if `lasting`, with the plan.
        """
        group, shared = self.files_beside(name), self.shared_beside(name)

        def checked(folder: Path) -> T:
            self._check(folder, group)
            is_graph = name in group and (name.endswith(".onnx") or any(name == route.model for route in self.routes))
            weights = confinement.files_named_by(folder / name, name) if is_graph else []
            if strays := [file for file in weights if file not in group and file not in shared]:
                raise DamagedPlan(f"The plan {self.folder} names a file that is not its own: {strays[0]!r}, in {name}.")
            # Runtimes map weights from their file, so a write into it would change a live model's answers, except on
            # Windows, which forbids the write. They also refuse weights that are behind a link.
            exposed = self.stored is not None and sys.platform != "win32"
            pieced = {file for file in weights if file in shared}
            if pieced or (weights and (exposed or any((folder / file).is_symlink() for file in weights))):
                copied = [file for file in (name, *weights) if file not in pieced]
                add = partial(self._join, folder, pieced) if pieced else None
                return self.held.use_copies(folder, copied, lambda to: function(to / name), lasting=lasting, add=add)
            return function(folder / name)

        return self.held.use(self.folder, sorted({*group, *self._holders(shared)}), checked, lasting=lasting)

    def _holders(self, shared: Iterable[str]) -> list[str]:
        return sorted({piece["file"] for name in shared for piece in self.shared[name]["pieces"]})

    def _join(self, folder: Path, names: Iterable[str], destination: Path) -> None:
        """The result's digest covers every byte that is used, so the stored files' are read only to name a fault."""
        for name in names:
            try:
                digest = shared_weights.join(folder, self.shared[name]["pieces"], destination / name)
                if digest != self.shared[name]["digest"]:
                    raise _damaged(self.folder, name, "is not what its pieces make")
            except (OSError, DamagedPlan):
                self._check(folder, self._holders([name]))
                raise

    def check_files_apart_from(self, name: str) -> None:
        """So that damage to a route that is built later shows at load, and not in the middle of serving."""
        others = sorted(self.files.keys() - set(self.files_beside(name)))
        self.held.use(self.folder, others, partial(self._check, names=others))

    def checked_path(self, name: str) -> Path:
        return self.use(name, Path, lasting=True)

    def _check(self, folder: Path, names: Iterable[str]) -> None:
        for name in names:
            path = folder / name
            try:
                if not path.is_file() or file_digest(path) != self.files[name]:
                    raise _damaged(self.folder, name, "has changed" if path.exists() else "is missing")
            except OSError as error:
                raise _damaged(self.folder, name, f"cannot be read ({error.strerror})") from error

    def is_whole(self) -> bool:
        try:
            self._check(self.folder, self.files)
        except DamagedPlan:
            return False
        return True

    def write_manifest(self) -> None:
        parts = {"signature": self.signature.to_json(), "routes": [route.to_json() for route in self.routes]}
        parts |= {part: getattr(self, part) for part in _PLAIN_PARTS}
        parts |= {"state": asdict(self.state)} if self.state.links else {}
        manifest.write_manifest(self.folder, without_samples(parts))

    def copy_to(self, destination: Path, *, link: bool = False, weights_once: bool = False) -> "Plan":
        """Write the plan elsewhere, atomically. `link` shares the files' storage, which only the cache may do.

        `weights_once` is for a new plan, whose draft stays in use. It leaves out the weights that the plan repeats.
        """
        if self.stored:
            return self.stored.copy_to(destination, link=link, weights_once=weights_once)
        destination = check_destination(destination)
        if destination == self.folder.resolve() and self.held.are_in(self.folder, self.files):
            return self
        with replacing_folder(destination, self.readers) as scratch:

            def fill(origin: Path) -> None:
                apart = _external_weights(origin, self.files) if weights_once else set()
                for name in self.files:
                    if not (origin / name).is_file():
                        raise _damaged(self.folder, name, "is missing")
                    (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                    (scratch / name).unlink(missing_ok=True)
                    (link_or_copy if link and name not in apart else _copy)(origin / name, scratch / name)

            self.held.use(self.folder, list(self.files), fill)
            if not link:
                self._check(scratch, self.files)
            files, shared = self.files, self.shared
            if weights_once:
                files, shared = shared_weights.share(scratch, files)
            if self.attached:
                files = files | self.attached.write(scratch)
            copy = replace(self, folder=scratch, files=files, shared=shared, held=PinnedFiles(), attached=None).hold()
            copy.write_manifest()
        return replace(copy, folder=destination)


def _beside(name: str, others: Iterable[str]) -> list[str]:
    return [other for other in others if other.partition("/")[0] == name.partition("/")[0]]


def _damaged(folder: Path, name: str, state: str) -> DamagedPlan:
    return DamagedPlan(f"The plan {folder} is damaged: {name} {state}. Copy it again, or tune again.")


def _external_weights(folder: Path, names: Iterable[str]) -> set[str]:
    """ONNX's own readers refuse such a file while it has a second hard link, and so at times does ONNX Runtime."""
    graphs = [name for name in names if name.endswith(".onnx") and (folder / name).is_file()]
    return {weights for name in graphs for weights in confinement.files_named_by(folder / name, name)}


def _copy(origin: Path, target: Path) -> None:
    shutil.copyfile(origin, target)
    flush_to_disk(target)  # before it replaces a plan that a power cut would have left whole


def is_plan(path: Path) -> bool:
    """Whether a path is meant as a plan, whole or not."""
    return (path / MANIFEST).is_file() or (path.is_dir() and path.suffix == ".lap")


def read_plan(folder: Path) -> Plan:
    return _of_one_plan(folder, _read_plan)


def _of_one_plan(folder: Path, look: Callable[[Path], T]) -> T:
    """Look again whenever another writer put a new plan in its place meanwhile."""
    while True:
        watch = PinnedFiles()
        watch.hold(folder, [MANIFEST])
        try:
            result = look(folder)
        except InputError:
            if watch.are_in(folder, [MANIFEST]):
                raise
        else:
            if watch.are_in(folder, [MANIFEST]):
                return result


def _read_plan(folder: Path) -> Plan:
    confinement.check_name(folder, MANIFEST)
    document = manifest.read_manifest(folder)
    try:
        plan = Plan(
            folder,
            Signature.from_json(document["signature"]),
            [Route.from_json(route) for route in document["routes"]],
            **{part: document[part] for part in _PLAIN_PARTS},
            state=State(**document.get("state", {})),
            readers=readers_of(folder),
        )
    except TypeError as error:
        raise manifest.invalid(folder, brief(error)) from error
    stand_ins = plan.extra["stand_ins"] if plan.kind == "module" else []
    for name in (*(route.model for route in plan.routes), *stand_ins):
        if name not in plan.files:
            raise confinement.not_its_own(folder, name)
    for name in (*plan.files, *plan.shared):
        confinement.check_name(folder, name)
    if fault := shared_weights.fault(plan.shared, {name: _size(folder, name) for name in plan.files}):
        raise manifest.invalid(folder, fault)
    return plan.hold()


def _size(folder: Path, name: str) -> int:
    with suppress(OSError, ValueError):
        if stat.S_ISREG((status := (folder / name).stat()).st_mode):
            return status.st_size
    raise _damaged(folder, name, "is missing")


def check_destination(path: Path) -> Path:
    """The resolved path, if a plan may be written there: nothing is replaced but an earlier plan."""
    path = path.expanduser().resolve()
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        _of_one_plan(path, _check_replaceable)
    parent = next(parent for parent in path.parents if parent.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {path}: {parent} is not a folder that can be written to.")
    if os.path.ismount(path):
        raise InputError(f"{path} is a mount point, which cannot be replaced. Name a folder in it, such as model.lap.")
    return path


def _check_replaceable(path: Path) -> None:
    try:
        own = {MANIFEST, *manifest.read_unchecked(path)["files"]}
    except (InputError, KeyError, TypeError):
        state = "has no readable list of its files" if is_plan(path) else "exists and is not a plan"
        raise InputError(f"{path} {state}, so it was left alone. Remove it, or choose another name.") from None
    present = (Path(parent, name).relative_to(path) for parent, _, names in os.walk(path) for name in names)
    if others := [file for file in present if file.as_posix() not in own and file.name not in _DESKTOP_LITTER]:
        raise InputError(
            f"The plan {path} also holds {min(others)}, which would be lost. Move it, or choose another name."
        )
