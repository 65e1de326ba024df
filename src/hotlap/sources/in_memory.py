"""An ONNX model or an ExecuTorch program in memory. Backends and workers read files, so it gets a private one."""

import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.backends import onnxruntime
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, brief
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed
from hotlap.plans.model import Model
from hotlap.sources.onnx import OnnxSource
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Opener, open_file
from hotlap.sources.staged import StagedSource
from hotlap.sources.stored import ProgramSource
from hotlap.system.files import remove, replacing_file
from hotlap.system.permissions import OWNER
from hotlap.system.runtimes import import_runtime

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile

_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


class MemorySource(OnnxSource):
    """Its file is removed with it."""

    def __init__(self, model: Any) -> None:
        content = _serialized(model)
        folder = Path(tempfile.mkdtemp(prefix="hotlap-"))
        self._discard = weakref.finalize(self, _remove_if_ours, folder, os.getpid())
        self._weights: str | None = None
        path = folder / f"in-memory-{zlib.crc32(content):08x}.onnx"  # the name tells two apart in a report
        with replacing_file(path, OWNER) as scratch:
            scratch.write_bytes(content)
        super().__init__(path)
        self.name = path.name

    @cached_property
    def graph(self) -> "OnnxFile":
        import_runtime("onnx")
        from hotlap.model.onnx_file import read_onnx

        try:
            return read_onnx(self._given, self._fetch)
        except InputError as error:
            self._discard()
            text = str(error).replace(str(self._given), self.name).replace(self.name, "The model in memory")
            raise InputError(text) from error.__cause__

    def _fetch(self, name: str) -> Path:
        if not (self._weights and (origin := Path(self._weights, name)).is_file()):
            raise InputError(
                f"{self.name} keeps its weights in {name}, and bytes do not say where that is. Give the model's path."
            )
        copy = self._given.parent / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        with replacing_file(copy, OWNER) as scratch:
            shutil.copyfile(origin, scratch)
        return copy

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        if request.session and request.session.options is not None:
            with suppress(RuntimeError):
                self._weights = request.session.options.get_session_config_entry(_WEIGHTS_FOLDER)
        try:
            model = super().load(inputs, request)
        except BaseException:
            self._discard()
            raise
        plan = model._router.plan
        # Now if possible, since a pool's workers are killed with no chance to clean up. A device may read it again.
        if plan.held.all_open and plan.routes[0].recipe.backend == onnxruntime.NAME:
            self._discard()
        elif self._discard.detach():
            weakref.finalize(plan.held, _remove_if_ours, self._given.parent, os.getpid())
        return model

    @contextmanager
    def stage(
        self, inputs: InputRequest, request: Request, progress: Progress, started: float
    ) -> Iterator[tuple[StagedSource, Samples]]:
        try:
            with super().stage(inputs, request, progress, started) as staged:
                yield staged
        finally:
            self._discard()  # a failed trial's traceback can keep this object for long


class MemoryProgram(ProgramSource):
    """Its file is removed with it, or with the model that is loaded from it."""

    def __init__(self, program: Any) -> None:
        content, folder = getattr(program, "buffer", program), Path(tempfile.mkdtemp(prefix="hotlap-"))
        self._discard = weakref.finalize(self, _remove_if_ours, folder, os.getpid())
        (path := folder / f"in-memory-{zlib.crc32(content):08x}.pte").write_bytes(content)
        try:
            super().__init__(path)
        except InputError as error:
            self._discard()
            raise InputError(str(error).replace(str(path), "The program in memory")) from error.__cause__
        self.name = path.name

    def load(self, inputs: InputRequest, request: DeviceRequest) -> Model:
        model = super().load(inputs, request)
        if self._discard.detach():
            weakref.finalize(model._router.plan.held, _remove_if_ours, self.path.parent, os.getpid())
        return model

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        return partial(open_file, ProgramSource, self.path, feeds[:1] or None, request)


def _serialized(model: Any) -> Any:
    if not hasattr(model, "SerializeToString"):
        return model if isinstance(model, bytes | bytearray) else bytes(model)
    try:
        return model.SerializeToString()
    except Exception as error:  # protobuf's implementations differ in what they raise
        raise InputError(
            f"The ModelProto cannot be serialized ({brief(error)}). If it is over 2 GB, save it with external data, "
            "and give its path."
        ) from error


def _remove_if_ours(folder: Path, process: int) -> None:
    if os.getpid() == process:  # and not a fork of it
        remove(folder)
