"""A model on a target whose right answers come from the host, so that a faulty runtime cannot vouch for itself."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.measure.error import OutputKind
from hotlap.model.samples import feed_digest
from hotlap.model.signature import Feed
from hotlap.remote.wire import read_values
from hotlap.sources.staged import Handle, StagedOnnx
from hotlap.system.files import json_digest

if TYPE_CHECKING:
    from hotlap.model.onnx_file import OnnxFile


class HostReferenced(StagedOnnx):
    def __init__(self, source: "OnnxFile", evidence: Path, digest: str, kinds: dict[str, OutputKind]) -> None:
        super().__init__(source)
        self._evidence = evidence
        self.digest = json_digest([self.digest, digest])
        self.output_kinds.update(kinds)

    def open_reference(self, folder: Path) -> Handle:
        own, shipped = super().open_reference(folder), read_values(self._evidence)
        answers = dict(zip(map(feed_digest, shipped["feeds"]), shipped["reference"], strict=True))

        def outputs(feed: Feed) -> list[Any]:
            # Always run: its pace decides how many samples this machine can afford, and it answers for the sizes
            # that the search makes up.
            return answers.get(feed_digest(feed), own.outputs(feed))

        return replace(own, outputs=outputs)
