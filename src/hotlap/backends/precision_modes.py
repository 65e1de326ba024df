"""What the modes of hotlap's own rewrites cost. The times only order the mixes, and trials measure each one."""

from hotlap.backends.interface import LayerGroup, ModeCosts

# As shares of the layers' time in fp32.
_INT8_TIME = {True: 0.5, False: 0.28}  # by whether the CPU lacks an int8 dot product
_GROUPS_TIME, _HALF_TIME = 0.55, 0.5
_ROW_SCALING_PER_VALUE = 25  # in multiply-adds
_GROUPS_ERROR = 0.5
"""Squared, against scaling whole rows. What remains is nearly all the weights'."""


def half_modes(group: LayerGroup) -> ModeCosts:
    return {"half": (_HALF_TIME * group.work, group.squared_errors["half"])}


def int8_modes(group: LayerGroup, narrow: bool, *, rows: bool = True, groups: bool = False) -> ModeCosts:
    errors, time = group.squared_errors, _INT8_TIME[narrow] * group.work
    modes = {"static": (time, errors["static"])}
    if rows and "rows" in errors:
        modes["rows"] = (time + _ROW_SCALING_PER_VALUE * group.values, errors["rows"])
        if groups:
            modes["groups"] = (_GROUPS_TIME * group.work, _GROUPS_ERROR * errors["rows"])
    return modes
