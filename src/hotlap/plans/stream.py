"""One sequence of calls to a model with state, which keeps the state between them."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from hotlap.backends.interface import InPlace
from hotlap.errors import InputError
from hotlap.model.signature import Feed, Signature, as_array, quoted, shapes_of
from hotlap.model.state import Links, State
from hotlap.plans.calling import like_the_inputs

if TYPE_CHECKING:
    from hotlap.plans.model import Model


class Stream:
    """Get one from `Model.stream`. Any number can share a model, each in a thread of its own if you like.

    It is called as the model is, but without the state among the inputs or the outputs. A call that raises leaves
    the state as it was.
    """

    def __init__(self, model: "Model", state: State, initial: Mapping[str, Any] | None) -> None:
        self._model, self._start, self._lock = model, state, threading.Lock()
        self._whole, links = model._signature, state.links
        inputs = tuple(spec for spec in self._whole.inputs if spec.name not in links.values())
        outputs = tuple(spec for spec in self._whole.outputs if spec.name not in links) or self._whole.outputs
        self._signature = Signature(inputs, outputs)
        self._inputs, self._names = self._signature.input_names, self._signature.output_names
        self._places = {name: at for at, name in enumerate(self._whole.output_names)}
        self._carried = [(name, self._places[output]) for output, name in links.items()]
        self._form: list[Any] | None = None
        self._unbound: list[Any] | None = None
        """The form of call that was found to have no way in place."""
        self._state: Feed = {}
        self._in_place: _Buffers | None = None
        self.reset(initial)

    def reset(self, initial: Mapping[str, Any] | None = None) -> None:
        """Start again, from `initial`: the state by its inputs' names. What that leaves out is zeros."""
        names, initial = list(self._start.links.values()), {} if initial is None else initial
        if not isinstance(initial, Mapping):
            raise InputError(f"Give the state as a dict of {quoted(names)}, not as a {type(initial).__name__}.")
        initial = dict(_flattened(initial, names))
        if strangers := [name for name in initial if name not in names]:
            raise InputError(f"The state is {quoted(names)}, and {quoted(strangers)} is no part of it.")
        state = {
            spec.name: spec.coerce(initial[spec.name]).copy() for spec in self._whole.inputs if spec.name in initial
        }
        with self._lock:
            self._state, self._in_place, self._unbound = state, None, None

    @property
    def state(self) -> Feed:
        """A copy, by its inputs' names, which `reset` and `Model.stream` take. Zeros appear with the first call."""
        with self._lock:
            return {name: self._model._as_array(value).copy() for name, value in self._current().items()}

    def _current(self) -> Feed:
        return self._in_place.state() if self._in_place else self._state

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        """The named outputs, which may be the state's. For None, all the others, if there are any."""
        with self._lock:
            buffers = self._in_place if not output_names or output_names == self._names else None
            if buffers and (outputs := buffers.step(input_feed, self._model)) is not None:
                return outputs
            return self._run_carefully(output_names, input_feed)

    def _run_carefully(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]) -> list[Any]:
        model, links, buffers, names = self._model, self._start.links, self._in_place, self._names
        if output_names and output_names != names:
            self._whole.check_output_names(output_names)
            names = list(output_names)
        feed, state, form = self._valid(input_feed), self._current(), self._form
        is_usual = names is self._names
        if buffers and is_usual and feed is not input_feed and (converted := buffers.step(feed, model)) is not None:
            return converted
        if len(state) < len(links):
            state = state | self._start.zeros(self._whole, {**feed, **state})
        outputs = model._step({**feed, **state})
        self._state, self._in_place = {name: outputs[at] for name, at in self._carried}, None
        if is_usual and form is not self._unbound:
            self._bind(feed, state)
        arrays = [model._as_array(outputs[self._places[name]]) for name in names]
        if is_usual and names[0] not in links:
            return arrays
        return [array.copy() if name in links else array for name, array in zip(names, arrays, strict=True)]

    def _valid(self, feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """Arrays of the last call's types and shapes need no second look."""
        if self._form and type(feed) is dict and _form_of(feed) == self._form:
            return feed
        if isinstance(feed, Mapping) and (given := [name for name in self._start.links.values() if name in feed]):
            raise InputError(f"The stream keeps the state {quoted(given)} by itself. To set it, call reset.")
        valid = self._signature.coerce(feed)
        if (form := _form_of(valid) or []) != self._form:
            self._form = form
        return valid

    def _bind(self, feed: Mapping[str, Any], before: Feed) -> None:
        """Go on in place, if the state keeps its shape and the route can."""
        model, shapes = self._model, {name: tuple(value.shape) for name, value in self._state.items()}
        is_steady = all(before[name].shape == shape for name, shape in shapes.items())
        if is_steady and (call := model._in_place(shapes_of(dict(feed)) | shapes)):
            state = {name: model._as_array(value) for name, value in self._state.items()}
            self._in_place = _Buffers(call, model._router, self._start.links, self._names, feed, state)
        elif is_steady:
            self._unbound = self._form

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Inputs by position or name. One output gives one, several a tuple; tensors in give tensors out."""
        if len(args) == len(self._inputs) and not kwargs:
            feed = dict(zip(self._inputs, args))  # noqa: B905 - the keyword alone costs 0.3 µs
        else:
            feed = self._signature.bind(args, kwargs)
        arrays = feed
        for name, value in feed.items():
            if hasattr(value, "detach"):
                arrays = {**arrays, name: as_array(value, name)}
        outputs = self.run(None, arrays)
        return outputs[0] if arrays is feed and len(outputs) == 1 else like_the_inputs(outputs, feed)

    def __repr__(self) -> str:
        return f"<hotlap.Stream of {self._model!r}>"


def _flattened(values: Mapping[str, Any], names: list[str]) -> Iterator[tuple[str, Any]]:
    """A module's tuple, list or dict stands for its tensors."""
    for name, value in values.items():
        is_group = name not in names and any(each.startswith(f"{name}_") for each in names)
        if is_group and isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from _flattened({f"{name}_{key}": item for key, item in items}, names)
        else:
            yield name, value


def _form_of(feed: Feed) -> list[Any] | None:
    """None unless all are arrays of numbers."""
    form = [(name, each.dtype, each.shape) for name, each in feed.items() if type(each) is np.ndarray]
    return form if len(form) == len(feed) and not any(dtype.hasobject for _, dtype, _ in form) else None


class _Buffers:
    """The state twice over. A step reads one copy and writes the other, so a step that is handed on spoils nothing."""

    def __init__(
        self, call: InPlace, router: Any, links: Links, names: list[str], feed: Mapping[str, Any], state: Feed
    ) -> None:
        self._router, self._call, self._calls = router, call.call, router.calls
        now, later = ({name: np.array(value, order="C") for name, value in state.items()} for _ in range(2))
        self._now: list[Any]
        self._later: list[Any]
        self._now, self._later = (
            [*map(read.get, call.inputs), *(written.get(links.get(name, "")) for name in call.outputs)]
            for read, written in ((now, later), (later, now))
        )
        self._states = {id(self._now): now, id(self._later): later}
        self._inputs = [(name, array.shape, call.inputs.index(name)) for name, array in feed.items()]
        places = {name: len(call.inputs) + at for at, name in enumerate(call.outputs)}
        self._fresh = [(places[name], *call.outputs[name]) for name in names if name not in links]
        self._copied = [places[name] for name in names if name in links]

    def state(self) -> Feed:
        return self._states[id(self._now)]

    def step(self, feed: Mapping[str, Any], model: "Model") -> list[Any] | None:
        """None for a call that is not like the last, or that the route hands on. The call itself checks the types."""
        arrays, outputs = self._now, []
        try:
            for name, shape, at in self._inputs:
                arrays[at] = value = feed[name]
                if value.shape != shape:
                    return None
            if len(feed) != len(self._inputs) or model._router is not self._router:
                return None
        except (AttributeError, LookupError, TypeError):
            return None
        for at, shape, dtype in self._fresh:
            arrays[at] = output = np.empty(shape, dtype)
            outputs.append(output)
        if not self._call(arrays):
            return None
        self._now, self._later = self._later, arrays
        self._calls[0] += 1
        return outputs or [arrays[at].copy() for at in self._copied]
