"""The device keywords that the public functions and the commands share, as one request."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from hotlap.backends.request import DeviceRequest


def device_request(keywords: Mapping[str, Any], **overrides: Any) -> DeviceRequest:
    """From those of a function's keywords that name a field of the request, and were given."""
    given = {**keywords, **overrides}
    names = (field.name for field in fields(DeviceRequest))
    return DeviceRequest(**{name: given[name] for name in names if given.get(name) is not None})
