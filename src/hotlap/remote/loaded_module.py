"""What `load(module, samples, on=...)` returns: the module's export on a target, called as the module was."""

from collections.abc import Mapping
from typing import Any, NoReturn

from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError
from hotlap.model.pytorch.trees import Mismatch
from hotlap.model.signature import Feed, shapes_of
from hotlap.plans.axes import require_module_shapes
from hotlap.plans.route import require_finite
from hotlap.remote.loaded import RemoteModel
from hotlap.remote.returned_module import CalledThroughRun
from hotlap.remote.target import Remote
from hotlap.sources.module.portable import ProfiledModule
from hotlap.sources.source import Source


class RemoteModule(CalledThroughRun, RemoteModel):
    def __init__(self, export: Source, module: ProfiledModule, request: DeviceRequest, remote: Remote) -> None:
        CalledThroughRun.__init__(self, module.profile)
        self._shapes, samples = module.covered_shapes, module.samples
        RemoteModel.__init__(self, export, module.name, samples.feeds[:1], request, remote)
        self.report["notes"] = samples.notes

    def _valid(self, feed: Mapping[str, Any]) -> Feed:
        valid = super()._valid(feed)
        require_module_shapes(self._shapes, shapes_of(valid))
        require_finite([self._signature.input_names[at] for at in self._finite_inputs], valid)
        return valid

    def _in_eager_mode(self, mismatch: Mismatch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoReturn:
        # Answering here would pass this machine's result off as the device's.
        raise InputError(
            f"The export on {self.report['target']} does not cover this call: {str(mismatch).rstrip('.')}."
        ) from None

    __repr__ = RemoteModel.__repr__
