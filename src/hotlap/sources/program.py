"""An ExecuTorch program as a model to time or compare."""

import os
from functools import partial
from pathlib import Path

from hotlap.analysis import hosted
from hotlap.backends.request import DeviceRequest
from hotlap.model.executorch.program import read_program
from hotlap.model.signature import Feed
from hotlap.sources.source import Opener, Source
from hotlap.system.settings import StrPath


class ProgramSource(Source):
    kind = "program"

    def __init__(self, model: StrPath) -> None:
        self._program = read_program(Path(model))
        self.name, self.signature = os.fspath(model), self._program.signature

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        return partial(hosted.open_path, self._program.path, None, request)
