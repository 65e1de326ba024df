"""A module for a target that has no torch: it is exported here, and eager mode here is the reference."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from hotlap.errors import InputError
from hotlap.executors.candidate import Candidate
from hotlap.measure.exports import export_tolerance, judge_within
from hotlap.model.pytorch.inputs import read_inputs
from hotlap.model.pytorch.loading import Opened
from hotlap.model.pytorch.profile import ModuleProfile, profile_module
from hotlap.model.pytorch.tensors import to_array, to_tensor
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed
from hotlap.sources.source import InputRequest


@dataclass(frozen=True)
class ProfiledModule:
    name: str
    profile: ModuleProfile
    layout: Any
    notices: list[str]

    @classmethod
    def of(cls, opened: Opened, inputs: InputRequest, seconds: float) -> Self:
        """Samples are run for `seconds`."""
        given = read_inputs(
            opened,
            inputs.samples,
            shapes=inputs.shapes,
            batch=inputs.batch,
            to_inputs=inputs.to_inputs,
            most=inputs.most_to_tune_on,
        )
        profile = profile_module(opened.module, given.calls, seconds=seconds)
        return cls(opened.name, profile, given.layout, [*opened.notices, *given.notes])

    @property
    def samples(self) -> Samples:
        names = [port.name for port in self.profile.interface.inputs]
        feeds = [dict(zip(names, map(to_array, tensors), strict=True)) for tensors in self.profile.inputs]
        return Samples(feeds, self.layout, [*self.notices, *self.profile.notices])

    @property
    def covered_shapes(self) -> dict[str, Any]:
        """The part of the interface that holds its limits on sizes, as JSON."""
        interface = self.profile.interface
        inputs = [{"name": port.name, "shape": list(port.shape)} for port in interface.inputs]
        return {"inputs": inputs, "limits": {axis: list(limit) for axis, limit in interface.limits.items()}}

    def open_eager(self, *_: object) -> Candidate:
        def answer(feed: Feed) -> list[Any]:
            result = self.profile.portable(tuple(map(to_tensor, feed.values())))
            return [*map(to_array, self.profile.interface.flatten_result(result))]

        return Candidate(answer)

    def exported_to(self, folder: Path) -> tuple[Path, Self]:
        """The checked ONNX file that `hotlap export` would write, and the module as far as that covers it."""
        from hotlap.model.pytorch.conversion import convert

        path = folder / (re.sub(r"\W", "_", self.name) + ".onnx")
        profile = convert(self.profile, path, judge_within(export_tolerance(self.profile))).profile
        if len(profile.inputs) < len(self.profile.inputs):
            raise InputError(f"The module's export does not cover all of the samples. {profile.notices[-1]}")
        return path, replace(self, profile=profile, notices=[*self.notices, sent_as_onnx(self.name)])


def sent_as_onnx(name: str) -> str:
    return f"{name} went to the target as its ONNX export, so that the target needs no torch."
