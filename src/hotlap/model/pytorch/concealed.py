"""A stored interface without the samples' text and numbers. It works on JSON, and imports no torch.

A constant argument is only ever compared, so its digest is enough. A constant in the result must be given back, and
may be made from those arguments, so it is enciphered with them: only a call that has them gets it.
"""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

Json = Any


def digest_of(constant: Json) -> str:
    return hashlib.sha256(b"hotlap constant " + json.dumps(constant).encode()).hexdigest()


def type_of(constant: Json) -> str | None:
    """The name of its type, for a constant that can be data. Others, such as None, flags and dtypes, are settings."""
    name = next(iter(constant)) if isinstance(constant, dict) else type(constant).__name__
    return name if name in ("str", "int", "float", "bytes", "tuple") else None


def constants_in(tree: Json) -> Iterator[Json]:
    if tree["kind"] == "constant":
        yield tree["value"]
    for child in tree.get("children", ()):
        yield from constants_in(child)


def secrets_of(interface: Json) -> list[Json]:
    """The constant arguments that are data, and are not concealed yet."""
    return [constant for _, tree in interface["arguments"] for constant in constants_in(tree) if type_of(constant)]


def conceal(interface: Json, stands_alone: bool) -> Json:
    """Unless the plan `stands_alone`, the module gives every result, whose constants may come from the tensors."""
    secrets, numbers = secrets_of(interface), itertools.count()

    def hidden(constant: Json) -> Json:
        return {"hidden": [type_of(constant), digest_of(constant)]}

    def sealed(constant: Json) -> Json:
        number = next(numbers)
        return {"sealed": [number, _cipher(json.dumps(constant).encode(), secrets, number).hex()]}

    result = interface["result"]
    if secrets or not stands_alone:
        result = _replaced(result, sealed if stands_alone else hidden)
    arguments = [[name, _replaced(tree, hidden)] for name, tree in interface["arguments"]]
    return {**interface, "arguments": arguments, "result": result}


def unseal(number: int, content: bytes, secrets: list[Json]) -> Json:
    return json.loads(_cipher(content, secrets, number))


def _cipher(content: bytes, secrets: list[Json], number: int) -> bytes:
    stream = hashlib.shake_256(json.dumps([secrets, number]).encode()).digest(len(content))
    return bytes(byte ^ mask for byte, mask in zip(content, stream, strict=True))


def _replaced(tree: Json, change: Callable[[Json], Json]) -> Json:
    if tree["kind"] == "constant" and type_of(tree["value"]):
        return {**tree, "value": change(tree["value"])}
    return (
        {**tree, "children": [_replaced(child, change) for child in tree["children"]]} if "children" in tree else tree
    )
