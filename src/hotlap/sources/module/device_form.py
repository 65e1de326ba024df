"""The form in which a module is exported for the device that was asked for: its opset, and an NPU's fixed shapes."""

import contextlib
from collections.abc import Callable

from hotlap.backends.providers.backend import named_pairing
from hotlap.backends.request import DeviceRequest
from hotlap.errors import CheckError
from hotlap.model.pytorch.conversion import DEFAULT_OPSET, Conversion, checked_opset, fixed
from hotlap.model.pytorch.profile import ModuleProfile


def for_the_device(profile: ModuleProfile, request: DeviceRequest, one_shape: bool) -> tuple[ModuleProfile, list[int]]:
    """The profile to export, and the opsets to try in turn.

    A search builds each common shape by itself, so without `one_shape` the axes that vary among the samples stay open.
    """
    pairing = named_pairing(request.choice)
    if pairing and pairing.needs_fixed_shapes:
        sizes = [profile.interface.sizes(inputs) for inputs in profile.inputs]
        axes = {axis for axis in profile.interface.axes() if one_shape or len({each[axis] for each in sizes}) == 1}
        profile = fixed(profile, axes, "an NPU takes fixed shapes") if axes else profile
    if request.opset is not None:
        return profile, [checked_opset(request.opset)]
    return profile, [pairing.provider.opset, DEFAULT_OPSET] if pairing and pairing.provider.opset else [DEFAULT_OPSET]


def at_first_opset(opsets: list[int], convert: Callable[[int], Conversion]) -> Conversion:
    """The one that a vendor recommends may lack an operator of the module's."""
    for opset in opsets[:-1]:
        with contextlib.suppress(CheckError):
            return convert(opset)
    return convert(opsets[-1])
