"""Folders for providers' compiled models.

Core ML, MIGraphX and TensorRT find a compiled model by its file name and would serve it after the weights changed,
so each model content, set of options and set of versions gets a folder of its own.
"""

import atexit
import contextlib
import copy
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

from filelock import FileLock

from hotlap.backends.interface import Target
from hotlap.backends.providers import installed, vitisai
from hotlap.backends.providers.choice import DeviceChoice
from hotlap.backends.providers.configure import use_cache
from hotlap.backends.providers.provider import NoRealShare, Provider, Setup
from hotlap.backends.providers.selection import ProviderDevice
from hotlap.backends.providers.table import VITISAI
from hotlap.errors import DeviceError, InputError
from hotlap.model.onnx_file import read_graph, read_onnx
from hotlap.system.files import file_digest, json_digest, write_json
from hotlap.system.settings import cache_root, make_cache_folder

FOLDER = "compiled"
RECORD = "hotlap.json"
RECORD_VERSION = 1

State = Literal["hit", "miss", "off", "unused"]
T = TypeVar("T")


@dataclass
class Built(Generic[T]):
    result: T
    facts: dict[str, Any]
    """Kept in the cache's record, and handed back on a hit."""


Build = Callable[[Setup, Path | None, dict[str, Any] | None], Built[T]]
"""Makes the model ready to run, from a setup, its cache folder and that folder's record."""


def with_compile_cache(
    pairing: ProviderDevice, setup: Setup, target: Target, choice: DeviceChoice, build: Build[T]
) -> tuple[T, dict[str, Any]]:
    """Call `build` with the provider's cache set up, and report what was sent and whether the cache was hit."""
    provider = pairing.provider

    def attempt(folder: Path | None, record: dict[str, Any] | None = None) -> tuple[Built[T], Setup]:
        sent = copy.deepcopy(setup)
        if folder:
            use_cache(provider, sent, folder)
        return build(sent, folder, record), sent

    def report(sent: Setup, state: State | None, folder: Path | None = None) -> dict[str, Any]:
        return {
            "device": pairing.chip.id,
            "device_name": pairing.chip.name,
            "provider": provider.name,
            "options": {key: "…" if "encryption" in key else value for key, value in sent.options.items()}
            | sent.session_config,
            "lower_precision": sent.precision,
            "memory_limit_bytes": sent.memory_limit,
            "compile_cache": state and {"state": state, "path": folder and str(folder)},
            "device_notes": sent.notes,
        }

    with contextlib.ExitStack() as stack:
        cache = None
        if (
            provider.has_cache
            and choice.compile_cache
            and not _sets_own_cache(setup)
            and not _is_precompiled(target, provider)
        ):
            cache = CompileCache.of(provider, setup, content_digest(target), choice)
            try:
                stack.enter_context(cache.locked())
                record = cache.open()
            except OSError as error:
                if choice.cache_path:
                    raise InputError(
                        f"The cache path {choice.cache_path} cannot be written: {error.strerror}."
                    ) from error
                setup.notes.append(f"Nothing was cached: {cache.folder.parent} cannot be written ({error.strerror}).")
                cache = None
        if cache is None:
            # Given no folder, VitisAI caches in one of its own choosing.
            scratch = tempfile.mkdtemp(prefix="hotlap-") if provider is VITISAI else None
            if scratch:
                atexit.register(shutil.rmtree, scratch, ignore_errors=True)
            built, sent = attempt(Path(scratch, "model") if scratch else None)
            return built.result, report(sent, "off" if provider.has_cache else None)

        before = cache.contents()
        try:
            built, sent = attempt(cache.folder, record)
        except DeviceError as error:
            if record is None:
                cache.discard()
            if record is None or not cache.is_ours or isinstance(error, NoRealShare):
                raise
            with cache.set_aside():
                cache.open()
                before, (built, sent) = {}, attempt(cache.folder)
            sent.notes.append("The compile cache could not be loaded, and was rebuilt.")
        return built.result, report(
            sent, cache.finish(before, {"model": target.path.name, **built.facts}), cache.folder
        )


def content_digest(target: Target) -> str:
    """Covers the weights, external ones too, and any shapes that the build is fixed to."""
    return json_digest([read_onnx(target.path).digest, target.shapes])


def setup_identity(provider: Provider, setup: Setup) -> dict[str, Any]:
    """Everything but the model that a compiled form or a check depends on."""
    chip, files = setup.chip, provider.file_keys
    return {
        "provider": [provider.ort_name, setup.is_plugin, installed.versions(provider)],
        "chip": [chip.kind, chip.name, chip.pci_device, chip.driver],
        "options": {key: file_digest(Path(value)) if key in files else value for key, value in setup.options.items()},
        "session": setup.session_config,
    }


def _is_precompiled(target: Target, provider: Provider) -> bool:
    return provider.caches_as_context and any(
        node.op_type == "EPContext" for node in read_graph(target.path).graph.node
    )


def _sets_own_cache(setup: Setup) -> bool:
    """A cache that the user set up through a provider's own options is left to them."""
    given = " ".join([*setup.options, *setup.session_config, setup.options.get("load_config", "")])
    found = re.search(r"cache_?(dir|path|key)|trt_engine_cache|ep\.context_(enable|file)", given, re.IGNORECASE)
    if found:
        setup.notes.append("The options set a compile cache of their own, which hotlap does not keep fresh.")
    return bool(found)


@dataclass
class CompileCache:
    folder: Path
    key: str
    is_ours: bool
    """False for a folder that the user named exactly: nothing in that is ever removed."""

    @classmethod
    def of(cls, provider: Provider, setup: Setup, model_digest: str, choice: DeviceChoice) -> "CompileCache":
        key = json_digest([model_digest, setup_identity(provider, setup)])[:24]
        if choice.cache_path and choice.exact_cache_path and provider is VITISAI:
            if Path(choice.cache_path).name in ("", ".."):
                raise InputError(f"For VitisAI the cache path is DIR/KEY, and {choice.cache_path} has no KEY.")
            return cls(Path(choice.cache_path), key, is_ours=False)
        root = Path(choice.cache_path).absolute() if choice.cache_path else cache_root(choice.cache_dir) / FOLDER
        return cls(root / f"{provider.name}-{key}", key, is_ours=True)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """One process compiles; the others wait, and then get a hit."""
        with contextlib.ExitStack() as stack:
            try:
                make_cache_folder(self.folder.parent)
                stack.enter_context(FileLock(self.folder.with_name(f"{self.folder.name}.lock")))
            except OSError:
                if not self.folder.is_dir():  # a finished cache may be shipped read-only
                    raise
            yield

    def open(self) -> dict[str, Any] | None:
        """Make the folder ready, and return its record if a compile into it ever finished."""
        record = self._record()
        if self.is_ours:
            if record is None:
                self.discard()  # what an interrupted compile left
                make_cache_folder(self.folder)
        elif record and record.get("key") != self.key:
            raise InputError(
                f"{self.folder} was compiled from another model, other options or other versions, and would be used "
                "in place of this one. Give --cache-path a new last part, or delete that folder."
            )
        return record

    def contents(self) -> dict[Path, tuple[int, int]]:
        files = (path for path in self.folder.rglob("*") if path.name not in (RECORD, vitisai.REPORT_FILE))
        return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file()}

    def finish(self, before: dict[Path, tuple[int, int]], facts: dict[str, Any]) -> State:
        """Record a compile that worked. No provider says whether it used its cache, so the files have to."""
        after = self.contents()
        if not after:
            self.discard()
            return "unused"
        with contextlib.suppress(OSError):
            write_json(self.folder / RECORD, {"version": RECORD_VERSION, "key": self.key, **facts})
        # Logs and small notes are rewritten on a hit too; the compiled model, the largest file, is not.
        largest = max(after, key=after.__getitem__)
        return "hit" if after.keys() <= before.keys() and before[largest] == after[largest] else "miss"

    def discard(self) -> None:
        if self.is_ours:
            shutil.rmtree(self.folder, ignore_errors=True)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Try without a cache that may be damaged. If that fails too, the cache was not the cause, and is kept."""
        aside = self.folder.with_name(f".{self.folder.name}.suspect")
        shutil.rmtree(aside, ignore_errors=True)
        self.folder.rename(aside)
        try:
            yield
        except BaseException:
            self.discard()
            aside.rename(self.folder)
            raise
        shutil.rmtree(aside, ignore_errors=True)

    def _record(self) -> dict[str, Any] | None:
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
        except (OSError, ValueError):
            return None
        return record if isinstance(record, dict) and record.get("version") == RECORD_VERSION else None
