"""A model on a target whose right answers come from the host, so that a faulty runtime cannot vouch for itself."""

from pathlib import Path
from typing import TYPE_CHECKING

from hotlap.executors.candidate import Candidate
from hotlap.measure.error import OutputKind
from hotlap.model.samples import feed_digest
from hotlap.remote.wire import read_values
from hotlap.sources.staged import StagedOnnx
from hotlap.system.files import file_digest, json_digest

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile


class HostReferenced(StagedOnnx):
    def __init__(self, graph: "OnnxFile", reference: Path, kinds: dict[str, OutputKind]) -> None:
        super().__init__(graph)
        self.reference, self.digest = reference, json_digest([self.digest, file_digest(reference)])
        self.output_kinds.update(kinds)

    def open_reference(self, folder: Path) -> Candidate:
        own, shipped = super().open_reference(folder), read_values(self.reference)
        # A stream's calls all come, and those with no reference are last.
        answers = dict(zip(map(feed_digest, shipped["feeds"]), shipped["reference"], strict=False))
        # Always run: its pace decides how many samples this machine can afford, and it answers for the sizes that the
        # search makes up.
        return Candidate(lambda feed: answers.get(feed_digest(feed), own.answer(feed)), own.call)
