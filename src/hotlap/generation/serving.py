"""Answering one call of `generate`. transformers still picks the tokens, and native computes each step."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from threadpoolctl import ThreadpoolController
from transformers import GenerationMixin
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput

from hotlap.generation.caches import Loan, loan_of
from hotlap.generation.calls import Step, read_encoded, read_source, read_step, stand_in
from hotlap.generation.capture import cache_keyword
from hotlap.generation.choosing import Criteria, Processors
from hotlap.generation.stored import Generator
from hotlap.native.decoder import SOURCE, TOKENS, Feed, State
from hotlap.native.views import Unsupported

NEXT = "hotlap's next step"
"""The one argument of a step that was not prepared: all tokens so far, and the loop's own arguments."""
_USUAL_LOOPS = ("greedy_search", "sample", "beam_search", "beam_sample")
_READS_THE_CACHE = "a way of decoding that reads or cuts the cache"
_LOGITS_OF_A_THREAD = 500_000


class Generation:
    """It runs the source. A subclass answers otherwise, or watches."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model = self.model
        twin = stand_in(model, **self.methods(kwargs))
        if model.config.is_encoder_decoder:
            encoder = stand_in(model.get_encoder(), forward=self.encode)
            vars(twin)["get_encoder"] = lambda *a, **k: model.get_encoder(*a, **k) if a or k else encoder
        vars(twin).pop("generate", None)
        before = dict(vars(twin))
        try:
            return twin.generate(*args, **kwargs)
        finally:
            vars(model).update({name: now for name, now in vars(twin).items() if now is not before.get(name, twin)})

    def methods(self, kwargs: dict[str, Any]) -> dict[str, Callable[..., Any]]:
        """Those of the model that it answers, in a `generate` with these arguments."""
        return {"forward": self.forward, "prepare_inputs_for_generation": self.prepare}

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
        self._is_usual, self._skipped = False, 0
        self._source_shape = tuple(tuned.record["source_shape"] or ())

    def generate(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super().generate(args, kwargs)
        finally:
            self._free_threads()
            for loan in list(self._loans):
                loan.give_back()

    def methods(self, kwargs: dict[str, Any]) -> dict[str, Callable[..., Any]]:
        model, methods = self.model, super().methods(kwargs)

        def are_usual(*names: str) -> bool:
            return all(getattr(getattr(model, x), "__func__", None) is getattr(GenerationMixin, x, ()) for x in names)

        rules = {"_get_logits_processor": self._processors, "_get_stopping_criteria": self._criteria}
        if (
            kwargs.get("custom_generate")
            or kwargs.get("assistant_model")
            or not are_usual(*rules, "_sample", "_beam_search")
        ):
            return methods
        update, is_watched = "_update_model_kwargs_for_generation", model._forward_hooks or model._forward_pre_hooks
        may_skip = not is_watched and are_usual(update, "prepare_inputs_for_generation")
        return methods | rules | ({update: self._update} if may_skip else {})

    # In the usual loops, a step's inputs follow from the last one's, and are prepared only if the source needs them.

    def _processors(self, generation_config: Any, **others: Any) -> Any:
        """Each loop starts here."""
        processors, mode = (
            self.model._get_logits_processor(generation_config, **others),
            generation_config.get_generation_mode(),
        )
        self._is_usual, self._skipped = mode in _USUAL_LOOPS and not generation_config.is_assistant, 0
        self._is_usual &= all(len(inspect.signature(each.__call__).parameters) <= 2 for each in processors)
        return Processors(processors) if self._is_usual else processors

    def _criteria(self, *args: Any, **kwargs: Any) -> Any:
        criteria = self.model._get_stopping_criteria(*args, **kwargs)
        return Criteria(criteria) if self._is_usual else criteria

    def _loan(self, arguments: dict[str, Any]) -> Loan | None:
        return None if (cache := arguments.get(self._keyword)) is None else loan_of(cache)

    def _update(self, outputs: Any, arguments: dict[str, Any], **others: Any) -> dict[str, Any]:
        if self._is_usual and self._loan(arguments):
            self._skipped += 1
            return arguments
        arguments, self._skipped = self._caught_up(arguments), 0
        return self.model._update_model_kwargs_for_generation(outputs, arguments, **others)

    def _caught_up(self, arguments: dict[str, Any]) -> dict[str, Any]:
        update, has_encoder = self.model._update_model_kwargs_for_generation, self.model.config.is_encoder_decoder
        return update({}, dict(arguments), has_encoder, num_new_tokens=self._skipped) if self._skipped else arguments

    def prepare(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        if self._skipped and kwargs.get("next_sequence_length") == 1 and not args:
            return {NEXT: (input_ids, kwargs)}
        return super().prepare(input_ids, *args, **self._caught_up(kwargs))

    def _next(self, input_ids: Any, arguments: dict[str, Any]) -> Any:
        try:
            if not (loan := self._loan(arguments)):
                raise Unsupported(_READS_THE_CACHE)
            logits = self._decoder.step(loan.state, input_ids.numpy()[:, -1:].astype(np.int64))
        except Unsupported as reason:
            return self.leave_step(str(reason), (), {NEXT: (input_ids, arguments)})
        self._count(None)
        return SimpleNamespace(logits=torch.from_numpy(logits))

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
        if NEXT in kwargs:
            return self._next(*kwargs[NEXT])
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
        if NEXT in kwargs:
            input_ids, arguments = kwargs[NEXT]
            kwargs = super().prepare(input_ids, **self._caught_up(arguments)) | {"return_dict": True}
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
            self._refused[cache] = _READS_THE_CACHE
        encoded = self._encode(step.source) if step.source else step.encoded
        state = self._decoder.start(batch, None if encoded is None else read_encoded(torch.as_tensor(encoded), batch))
        if cache is not None:
            self._loans.add(Loan(cache, state, self._dtype))
        return state
