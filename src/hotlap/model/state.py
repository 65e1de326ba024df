"""A model's state: the outputs that are the next call's inputs."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hotlap.errors import InputError
from hotlap.model.signature import Feed, Signature, ValueSpec, format_shape, quoted, shapes_of

Links = dict[str, str]
"""The input that each output feeds."""


@dataclass(frozen=True)
class State:
    links: Links = field(default_factory=dict)
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of each of those inputs as a stream starts. An axis that grows is 0."""

    def zeros(self, signature: Signature, feed: Feed) -> Feed:
        """What a stream starts from. An axis with the name of one of `feed`'s, as a batch has, takes its size."""
        shapes, zeros = shapes_of(feed), {}
        named = {
            axis: size
            for spec in signature.inputs
            for axis, size in zip(spec.shape or (), shapes.get(spec.name, ()), strict=False)
            if isinstance(axis, str)
        }
        for spec in signature.inputs:
            if spec.name in self.links.values() and spec.name not in feed:
                usual = self.shapes.get(spec.name)
                if usual is None:
                    sizes = [named.get(axis) if isinstance(axis, str) else axis for axis in spec.shape or ()]
                else:
                    axes = zip(spec.shape or usual, usual, strict=False)
                    sizes = [size and named.get(axis, size) if isinstance(axis, str) else size for axis, size in axes]
                if None in sizes or (usual is None and spec.shape is None):
                    raise InputError(f"The state '{spec.name}' is {spec.describe()}, so the first call must give it.")
                zeros[spec.name] = np.zeros([size or 0 for size in sizes], spec.dtype)
        return zeros


def checked_links(asked: Any) -> Links:
    if not (isinstance(asked, Mapping) and all(isinstance(name, str) for pair in asked.items() for name in pair)):
        raise InputError(f"The state must be a dict of names, as in {{'next_state': 'state'}}, not {asked!r}.")
    if shared := [name for name, count in Counter(asked.values()).items() if count > 1]:
        feeders = [output for output, name in asked.items() if name == shared[0]]
        raise InputError(f"The outputs {quoted(feeders)} cannot all feed the state '{shared[0]}'.")
    return dict(asked)


def resolve_links(asked: Links, signature: Signature) -> Links:
    """With the signature's own names. One name may stand for all the tensors of a module's tuple, list or dict."""
    outputs, inputs = ({spec.name: spec for spec in specs} for specs in (signature.outputs, signature.inputs))
    links: Links = {}
    for output, name in asked.items():
        if output not in outputs and f"{output}_output" in outputs:  # a module's, renamed to differ from its input
            output += "_output"
        if not (given := _parts(output, outputs)):
            hint = " The output comes first, and then the input." * (output in inputs and name in outputs)
            raise InputError(f"The state names the output '{output}', but the outputs are {quoted([*outputs])}.{hint}")
        if not (taken := _parts(name, inputs)):
            raise InputError(f"The state names the input '{name}', but the inputs are {quoted([*inputs])}.")
        if given.keys() != taken.keys():
            raise InputError(f"{quoted([*given.values()])} cannot feed {quoted([*taken.values()])} one for one.")
        links |= {given[part]: taken[part] for part in given}
    for output, name in checked_links(links).items():
        if not can_feed(outputs[output], inputs[name]):
            raise cannot_feed(output, outputs[output].describe(), inputs[name])
    return links


def _parts(name: str, known: Collection[str]) -> dict[str, str]:
    """By what follows `name` in each."""
    if name in known:
        return {"": name}
    return {each[len(name) :].removesuffix("_output"): each for each in known if each.startswith(f"{name}_")}


def can_feed(output: ValueSpec, taken: ValueSpec) -> bool:
    """As far as their declared types and shapes tell."""
    if not (output.is_tensor and taken.is_tensor and output.dtype == taken.dtype and output.dtype.kind != "O"):
        return False
    if output.shape is None or taken.shape is None:
        return True
    return len(output.shape) == len(taken.shape) and all(
        one == other or not (isinstance(one, int) and isinstance(other, int))
        for one, other in zip(output.shape, taken.shape, strict=True)
    )


def cannot_feed(output: str, described: str, taken: ValueSpec) -> InputError:
    is_numeric = taken.is_tensor and taken.dtype.kind != "O"
    return InputError(
        f"The output '{output}' is {described}, so it cannot feed the state '{taken.name}', which is "
        f"{taken.describe()}.{' A state must be a tensor of numbers.' * (not is_numeric)}"
    )


def require_fit(links: Links, signature: Signature, outputs: Mapping[str, Any]) -> None:
    """Of one call's real outputs, whose declared shapes may have said less."""
    for output, name in links.items():
        spec, value = next(spec for spec in signature.inputs if spec.name == name), outputs[output]
        if not spec.fits(value.shape):
            raise cannot_feed(output, f"{value.dtype.name} {format_shape(value.shape)}", spec)


def with_optional_state(signature: Signature, asked: Links | None) -> Signature:
    """For reading samples, which may leave the state out."""
    names = resolve_links(asked or {}, signature).values()
    inputs = (
        replace(s, type=f"optional({s.type})") if s.name in names and not s.optional else s for s in signature.inputs
    )
    return replace(signature, inputs=tuple(inputs))
