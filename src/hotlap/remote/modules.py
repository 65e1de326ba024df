"""A PyTorch module for a target that has no torch: it is exported here, and eager mode here is the reference."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hotlap.errors import InputError, import_extra
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed

if TYPE_CHECKING:
    from hotlap.model.pytorch.profile import ModuleProfile
    from hotlap.sources.staged import Handle


@dataclass(frozen=True)
class ProfiledModule:
    name: str
    profile: "ModuleProfile"
    layout: Any
    notices: list[str]

    @property
    def samples(self) -> Samples:
        from hotlap.model.pytorch.tensors import to_array

        names = [port.name for port in self.profile.interface.inputs]
        feeds = [dict(zip(names, map(to_array, tensors), strict=True)) for tensors in self.profile.inputs]
        return Samples(feeds, self.layout, [*self.notices, *self.profile.notices])

    @property
    def covered_shapes(self) -> dict[str, Any]:
        """The part of the interface that holds its limits on sizes, as JSON."""
        interface = self.profile.interface
        inputs = [{"name": port.name, "shape": list(port.shape)} for port in interface.inputs]
        return {"inputs": inputs, "limits": {axis: list(limit) for axis, limit in interface.limits.items()}}

    def open_eager(self, *_: object) -> "Handle":
        from hotlap.model.pytorch.tensors import to_array, to_tensor
        from hotlap.sources.staged import Handle

        def outputs(feed: Feed) -> list[Any]:
            result = self.profile.portable(tuple(map(to_tensor, feed.values())))
            return [*map(to_array, self.profile.interface.flatten_result(result))]

        return Handle(outputs, lambda feed: (outputs, (feed,)))


@dataclass(frozen=True)
class Exported:
    path: Path
    module: ProfiledModule


def profile_for_target(
    model: Any, samples: Any, weights: Any = None, allow_pickle: bool = False, seconds: float = math.inf, **how: Any
) -> ProfiledModule:
    """Samples are run for `seconds`. `how` has the keywords of `read_inputs`."""
    import_extra("torch", "torch")
    from hotlap.model.pytorch.inputs import read_inputs
    from hotlap.model.pytorch.loading import open_module
    from hotlap.model.pytorch.profile import profile_module

    opened = open_module(model, weights, allow_pickle)
    inputs = read_inputs(opened, samples, **how)
    profile = profile_module(opened.module, inputs.calls, seconds=seconds)
    return ProfiledModule(opened.name, profile, inputs.layout, [*opened.notices, *inputs.notes])


def export_for_target(model: Any, samples: Any, folder: Path, **how: Any) -> Exported:
    """The checked ONNX file that `hotlap export` would write."""
    profiled = profile_for_target(model, samples, **how)
    from hotlap.api.export import export_tolerance, judge_within
    from hotlap.model.pytorch.conversion import convert

    path = folder / (re.sub(r"\W", "_", profiled.name) + ".onnx")
    profile = convert(profiled.profile, path, judge_within(export_tolerance(profiled.profile))).profile
    if len(profile.inputs) < len(profiled.profile.inputs):
        raise InputError(f"The module's export does not cover all of the samples. {profile.notices[-1]}")
    notice = f"{profiled.name} went to the target as its ONNX export, so that the target needs no torch."
    return Exported(path, ProfiledModule(profiled.name, profile, profiled.layout, [*profiled.notices, notice]))
