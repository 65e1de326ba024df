"""A model that generates, loaded for this CPU.

Its encoder and its decoder are each a program of four stages: masks and positions in ONNX Runtime, the tokens' rows
from the module's own table, the keys and values for an encoder's result, and the layers.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from hotlap.native.codegen.targets import InstructionSet
from hotlap.native.key_values import CACHES, COUNTS, Growing, KeyValues, Layout
from hotlap.native.lowering import Loader
from hotlap.native.program import FILE, Segment, StoredProgram
from hotlap.native.runner import NativeSegment, session_for
from hotlap.native.views import Unsupported, View
from hotlap.native.weights import Arena

TOKENS, MASK, POSITIONS, WANTED = "tokens", "mask", "positions", "wanted"
SOURCE, SOURCE_MASK, ENCODED = "source", "source_mask", "encoded"
ENCODER, DECODER = "encoder", "decoder"
STAGES = [f"{part}/{Path(FILE).with_suffix(suffix)}" for part in (DECODER, ENCODER) for suffix in (".json", ".bin")]
"""The files that a `Decoder` may read from its folder."""

_PIECE, _ROUNDED_TO = 192, 8
"""A prompt runs in pieces, the last of them padded. So few sizes are ever laid out, and its masks stay small."""
_STEPS_AHEAD = 24

Feed = dict[str, np.ndarray]


class Weights(Protocol):
    """The module's, as float32."""

    def whole(self, name: str) -> np.ndarray: ...

    def rows(self, name: str, indices: np.ndarray) -> np.ndarray: ...


class _Stage(NativeSegment):
    """Its schedules do not depend on how many keys there are. What the kernels take on trust is checked here."""

    def __init__(self, segment: Segment, *others: Any) -> None:
        super().__init__(segment, *others)
        nodes = [node for node in segment.nodes if node.op in ("Remember", "CachedAttention")]
        self.layouts = {node.settings["is_cross"]: Layout.of(node.settings["layout"]) for node in nodes}
        reading = [node for node in nodes if node.op == "CachedAttention"]
        self._biases = {(name, node.settings["is_cross"]) for node in reading for name in node.inputs[3:]}
        self.cuts = dict.fromkeys(CACHES, np.s_[:1]) | {name: np.s_[..., :1] for name, _ in self._biases}
        self._written = CACHES[not reading]
        self._sized_by = TOKENS if reading else ENCODED
        if nodes and self._sized_by not in segment.inputs:
            raise ValueError("a stage is not given what it adds to its cache")

    def as_given(self, name: str, views: dict[str, View]) -> Any:
        if name in self.cuts or name == COUNTS:
            return Growing(name, views[name], views[self._sized_by].shape[1] * (name == self._written))
        return views[name]

    def advance(self, values: Feed, caches: list[KeyValues | None]) -> list[np.ndarray]:
        """The cache that it writes has the new tokens only if it returns."""
        counts = [0] * 4
        for at, cache in enumerate(caches):
            if cache:
                added = values[self._sized_by].shape[1] * (CACHES[at] == self._written)
                if added:
                    cache.make_room(added)
                values[CACHES[at]], counts[2 * at : 2 * at + 2] = cache.memory, (cache.length, cache.length + added)
        for name, is_cross in self._biases:
            if values[name].shape[-1] != counts[2 * is_cross + 1]:
                raise Unsupported("a mask is not as long as the keys are")
        values[COUNTS] = np.array(counts, np.int64)
        arrays, cuts = [values[name] for name in self.segment.inputs], self.cuts
        sized = [values[name][cuts[name]] if name in cuts else values[name] for name in self.segment.inputs]
        if not (chosen := self.schedule_for(sized)):
            raise Unsupported(self.refusal)
        if (outputs := self.run(chosen, arrays)) is None:
            raise Unsupported("a layer met a NaN or an infinity")
        for at, cache in enumerate(caches):
            if cache:
                cache.length = counts[2 * at + 1]
        return outputs


class _Program:
    def __init__(
        self, folder: Path, weights: Weights, precisions: Mapping[str, str], target: InstructionSet, threads: int
    ) -> None:
        stored, self._weights, spare = StoredProgram(folder / FILE), weights, list[Any]()
        self._prelude, self._lookups, memory, body = stored.segments
        for node in body.nodes:
            if node.op == "Linear" and node.settings["weights"] in precisions:
                node.settings["precision"] = precisions[node.settings["weights"]]
        self._masks: Callable[..., list[Any]] | None = None
        if self._prelude.model:
            self._masks = session_for(stored.tensor(self._prelude.model), 1)
        load = Loader(lambda name: (stored.tensor if name in stored.places else weights.whole)(name), target, Arena())
        self.body, self.weight_bytes = _Stage(body, stored, load, threads, spare), load.arena.used
        self.memory = _Stage(memory, stored, load, threads, spare)

    def reads(self, name: str) -> bool:
        return name in (*self._prelude.inputs, *self.body.segment.inputs)

    def masks(self, values: Feed) -> Feed:
        """What the first stage gives."""
        prelude = self._prelude
        if SOURCE_MASK not in values and self.reads(SOURCE_MASK):
            raise Unsupported("a mask that does not fit the encoder's input")
        try:
            found = (
                self._masks(prelude.inputs, prelude.outputs, [values[x] for x in prelude.inputs]) if self._masks else ()
            )
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise Unsupported("a position or a mask that does not fit the model") from error
        return dict(zip(prelude.outputs, found, strict=True))

    def run(self, given: Feed, caches: list[KeyValues | None], masks: Feed | None = None) -> np.ndarray:
        values = given | (self.masks(given) if masks is None else masks)
        try:
            for node in self._lookups.nodes:
                values[node.outputs[0]] = self._weights.rows(node.settings["weights"], values[node.inputs[0]])
        except (IndexError, RuntimeError) as error:
            raise Unsupported("a token that the model does not know") from error
        return self.body.advance(values, caches)[0]


@dataclass
class State:
    """One generation."""

    own: KeyValues
    cross: KeyValues | None = None
    """It has a sequence for each run of rows with the same source, as beams are."""
    given: Feed = field(default_factory=dict)
    """The encoder's result, and the masks and positions of the last step that was prepared."""
    ahead: list[tuple[Feed, Feed]] = field(default_factory=list)
    """The inputs and the first stage's results for the next steps, the last first."""

    def reorder(self, rows: np.ndarray) -> None:
        if self.cross:
            beams = self.own.batch // self.cross.batch
            if not np.array_equal(rows // beams, np.arange(self.own.batch) // beams):
                self.cross.reorder(rows % self.own.batch // beams)
        self.own.reorder(rows)


class Decoder:
    """Its methods raise Unsupported, and leave the state as it was, for a call that must be left to the source."""

    def __init__(
        self, folder: Path, weights: Weights, precisions: Mapping[str, str], target: InstructionSet, threads: int
    ) -> None:
        """`precisions` names the decoder's layers that are not in int16, by their weights."""
        self._decoder = _Program(folder / DECODER, weights, precisions, target, threads)
        has_encoder = (folder / ENCODER).exists()
        self._encoder = _Program(folder / ENCODER, weights, {}, target, threads) if has_encoder else None
        self.encoder_inputs = [SOURCE, *[SOURCE_MASK] * bool(self._encoder and self._encoder.reads(SOURCE_MASK))]
        self.step_bytes = self._decoder.weight_bytes

    def encode(self, source: Feed) -> np.ndarray:
        if not self._encoder:
            raise Unsupported("an encoder that was not tuned")
        return self._encoder.run(source, [])

    def start(self, batch: int, encoded: np.ndarray | None = None) -> State:
        own = KeyValues(self._decoder.body.layouts[0], batch)
        if encoded is None:
            return State(own)
        beams = next((at for at in range(1, batch) if not np.array_equal(encoded[at], encoded[0])), batch)
        if beams > 1 and (
            batch % beams or ((runs := encoded.reshape(-1, beams, encoded[0].size)) != runs[:, :1]).any()
        ):
            beams = 1
        cross, distinct = KeyValues(self._decoder.memory.layouts[1], batch // beams), encoded[::beams].copy()
        self._decoder.memory.advance({ENCODED: distinct, TOKENS: np.zeros((len(distinct), 1), np.int64)}, [None, cross])
        return State(own, cross, {ENCODED: encoded})

    def decode(self, state: State, given: Feed, last: int) -> np.ndarray:
        """The logits after the `last` of the new tokens. `given` has those, their positions, and the masks."""
        past, count, found = state.own.length, given[TOKENS].shape[1], []
        if count == 1 and MASK in state.given:
            expected = self._next_step(state)[0]
            if all(np.array_equal(expected.get(name, ()), given[name]) for name in given.keys() - {TOKENS}):
                return self.step(state, given[TOKENS])
        given = {name: each for name, each in state.given.items() if name == ENCODED} | given
        state.given, state.ahead = given, []
        try:
            if count == 1:
                return self._decoder.run(given | {WANTED: _FIRST}, [state.own, state.cross])
            for start in range(0, count, _PIECE):
                stop = min(start + _PIECE, count)
                wanted = np.arange(max(start, count - last), stop) - start
                found.append(self._piece(state, given, start, stop, wanted))
        except BaseException:
            state.own.length = past
            raise
        return found[0] if len(found) == 1 else np.concatenate(found, 1)

    def step(self, state: State, tokens: np.ndarray) -> np.ndarray:
        """`decode` for one more token of each sequence, which is not masked and has the next position."""
        given, masks = self._next_step(state)
        logits = self._decoder.run(given | {TOKENS: tokens}, [state.own, state.cross], masks)
        state.ahead.pop()
        return logits

    def _next_step(self, state: State) -> tuple[Feed, Feed]:
        if not state.ahead:
            state.ahead = self._next_steps(state.given)[::-1]
            state.given = state.ahead[0][0]
        return state.ahead[-1]

    def _next_steps(self, last: Feed) -> list[tuple[Feed, Feed]]:
        """Their masks are cut from those of one prompt, since a call of ONNX Runtime would meet cold caches."""
        (batch, length), program = last[MASK].shape, self._decoder
        mask = np.concatenate([last[MASK], np.ones((batch, _STEPS_AHEAD), np.int64)], 1)
        positions = last[POSITIONS][:, -1:] + np.arange(1, _STEPS_AHEAD + 1)

        def given(start: int, stop: int) -> Feed:
            own = {MASK: mask[:, : length + stop].copy(), POSITIONS: positions[:, start:stop].copy()}
            return last | own | {TOKENS: np.zeros((batch, stop - start), np.int64), WANTED: _FIRST}

        steps = [(first := given(0, 1), one := program.masks(first))]
        try:
            every = program.masks(given(0, _STEPS_AHEAD))
        except Unsupported:  # the table of positions ends among them
            return steps

        def cut(name: str, at: int) -> np.ndarray:
            sizes = zip(one[name].shape, every[name].shape, strict=True)
            places = [slice(a) if a == b else slice(at, at + 1) if a == 1 else slice(a + at) for a, b in sizes]
            return every[name][tuple(places)].copy()

        if all(np.array_equal(cut(name, 0), one[name]) for name in one):
            steps += [(given(at, at + 1), {name: cut(name, at) for name in one}) for at in range(1, _STEPS_AHEAD)]
        return steps

    def _piece(self, state: State, given: Feed, start: int, stop: int, wanted: np.ndarray) -> np.ndarray:
        """Padding repeats the last token. No token sees those after it, and they are forgotten at once."""
        length, size = state.own.length + stop - start, stop - start
        cut = {TOKENS: given[TOKENS][:, start:stop], POSITIONS: given[POSITIONS][:, start:stop]}
        cut[MASK] = given[MASK][:, :length]

        def padded(extra: int) -> np.ndarray:
            values = {name: np.concatenate([x, x[:, -1:].repeat(extra, 1)], 1) for name, x in cut.items()}
            values[WANTED] = wanted if len(wanted) else _FIRST
            return self._decoder.run(given | values, [state.own, state.cross])[:, : len(wanted)]

        try:
            logits = padded(extra := -size % _ROUNDED_TO * (size > _ROUNDED_TO))
        except Unsupported:  # the padding may have passed the end of a table of positions
            if not extra:
                raise
            logits = padded(0)
        state.own.length = length
        return logits


_FIRST = np.zeros(1, np.int64)
