"""Answering one call of `generate`. transformers still picks the tokens, and native computes each step."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from hotlap.generation.caches import Loan, loan_of
from hotlap.generation.calls import Step, read_encoded, read_source, read_step, stand_in
from hotlap.generation.capture import cache_keyword
from hotlap.generation.stored import Generator
from hotlap.native.decoder import SOURCE, TOKENS, Feed, State
from hotlap.native.views import Unsupported

_LOGITS_OF_A_THREAD = 500_000


class Generation:
    """It runs the source. A subclass answers otherwise, or watches."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.model
        twin = stand_in(model, forward=self.forward, prepare_inputs_for_generation=self.prepare)
        if model.config.is_encoder_decoder:
            encoder = stand_in(model.get_encoder(), forward=self.encode)
            vars(twin)["get_encoder"] = lambda *a, **k: model.get_encoder(*a, **k) if a or k else encoder
        vars(twin).pop("generate", None)
        before = dict(vars(twin))
        try:
            return twin.generate(*args, **kwargs)
        finally:
            vars(model).update({name: now for name, now in vars(twin).items() if now is not before.get(name, twin)})

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.prepare_inputs_for_generation(*args, **kwargs)

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.get_encoder().forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.forward(*args, **kwargs)


@functools.cache
def _openmp() -> Any:
    return ThreadpoolController().select(user_api="openmp")


class FastGeneration(Generation):
    def __init__(self, model: Any, tuned: Generator, count: Callable[[str | None], None]) -> None:
        """`count` is told of each step: None if it was fast, and otherwise what it was left to the source for."""
        super().__init__(model)
        self._decoder, self._count, self._dtype, self._keyword = tuned.decoder, count, model.dtype, cache_keyword(model)
        self._loans, self._refused = weakref.WeakSet[Loan](), weakref.WeakKeyDictionary[Any, str]()
        self._encoded: tuple[Feed, np.ndarray] | None = None
        self._limit: Any = None
        self._source_shape = tuple(tuned.record["source_shape"] or ())

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super().generate(args, kwargs)
        finally:
            self._free_threads()
            for loan in list(self._loans):
                loan.give_back()

    def _hold_threads(self, logits: np.ndarray) -> None:
        """torch's threads would spin on native's cores after picking each token. The limit is this thread's alone."""
        if self._limit is None:
            self._limit = _openmp().limit(
                limits=min(torch.get_num_threads(), 1 + logits[:, 0].size // _LOGITS_OF_A_THREAD)
            )

    def _free_threads(self) -> None:
        if self._limit is not None:
            self._limit.restore_original_limits()
            self._limit = None

    def _encode(self, source: Feed) -> np.ndarray:
        """Whisper encodes its sound once to tell the language, and then again."""
        if self._source_shape not in ((), source[SOURCE].shape[1:]):
            raise Unsupported("sound or a picture of another size than was tuned")
        known: Any = self._encoded
        if not known or not all(
            np.array_equal(known[0][name], source.get(name, ())) for name in self._decoder.encoder_inputs
        ):
            known = self._encoded = {name: each.copy() for name, each in source.items()}, self._decoder.encode(source)
        return known[1]

    def encode(self, *args: Any, **kwargs: Any) -> Any:
        try:
            encoded = self._encode(read_source(self.model, args, kwargs))
        except Unsupported as reason:
            self._leave(str(reason))
            return super().encode(*args, **kwargs)
        return BaseModelOutput(last_hidden_state=torch.from_numpy(encoded.copy()).to(self._dtype))

    def _leave(self, reason: str) -> None:
        self._count(reason)
        self._free_threads()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            step = read_step(self.model, args, kwargs)
            logits = self._decoder.decode(self._state(step), step.given, step.last)
        except Unsupported as reason:
            return self.leave_step(str(reason), args, kwargs)
        self._count(None)
        self._hold_threads(logits)
        kind = Seq2SeqLMOutput if self.model.config.is_encoder_decoder else CausalLMOutputWithPast
        return kind(logits=torch.from_numpy(logits), **{self._keyword: step.cache})

    def leave_step(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._leave(reason)
        if (cache := kwargs.get(self._keyword)) is not None:
            self._refused[cache] = reason
            if loan := loan_of(cache):
                loan.give_back()
        return super().forward(*args, **kwargs)

    def _state(self, step: Step) -> State:
        cache, batch = step.cache, len(step.given[TOKENS])
        if cache is not None and (loan := loan_of(cache)):
            return loan.state
        if cache is not None:
            # One that was given back stays so: copying it at each step would cost more than the source does.
            if cache in self._refused:
                raise Unsupported(self._refused[cache])
            self._refused[cache] = "a way of decoding that reads or cuts the cache"
        encoded = self._encode(step.source) if step.source else step.encoded
        state = self._decoder.start(batch, None if encoded is None else read_encoded(torch.as_tensor(encoded), batch))
        if cache is not None:
            self._loans.add(Loan(cache, state, self._dtype))
        return state
