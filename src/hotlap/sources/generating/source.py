"""A generating model as a source for `bench`, whose call is `generate`."""

import contextlib
import logging
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from hotlap.backends.pytorch.devices import requested_gpu, synchronize
from hotlap.backends.request import DeviceRequest
from hotlap.errors import DeviceError, InputError
from hotlap.executors.candidate import Candidate
from hotlap.hardware.detect import chip_for
from hotlap.measure.tokens import TokenClock
from hotlap.model.pytorch.isolation import in_training_mode, random_state_kept
from hotlap.model.pytorch.tensors import dtype_name, to_tensor
from hotlap.model.samples import Samples
from hotlap.model.signature import Feed
from hotlap.sources.generating.loading import GivenModel, NamedModel, takes_sound
from hotlap.sources.generating.prompts import DEFAULT_PROMPT_TOKENS, made_up_calls, sampled_calls
from hotlap.sources.source import InputRequest, Opener, Source

_DEFAULT_NEW_TOKENS = 64


class GeneratingSource(Source):
    kind, in_process = "generating model", True

    def __init__(
        self, model: GivenModel | NamedModel, prompt_tokens: int | None, new_tokens: int | None, has_plans: bool
    ) -> None:
        self.name, self._model, self._has_plans = model.name, model, has_plans
        self._prompt_tokens, self._new_tokens = prompt_tokens, new_tokens or _DEFAULT_NEW_TOKENS
        self._loaded: dict[str, tuple[Any, float | None]] = {}
        if prompt_tokens and takes_sound(model.config):
            raise InputError(f"{self.name} takes sound, so leave out --prompt-tokens.")

    def read_calls(self, inputs: InputRequest) -> Samples:
        config = self._model.config
        if inputs.samples is None:
            length = self._prompt_tokens or DEFAULT_PROMPT_TOKENS
            self._check_length(length, "--prompt-tokens or --new-tokens")
            return made_up_calls(config, inputs.batch or 1, length)
        calls = sampled_calls(inputs, config, self._model.processor)
        if not takes_sound(config):
            longest = max(feed["input_ids"].shape[1] for feed in calls.feeds)
            self._check_length(longest, "--new-tokens, or shorten the samples")
        return calls

    def _check_length(self, prompt: int, remedy: str) -> None:
        """On a GPU, a position beyond the model's table would end the process."""
        config = self._model.config
        most = getattr(config.get_text_config(), "max_position_embeddings", None)
        needed = max(prompt, self._new_tokens) if config.is_encoder_decoder else prompt + self._new_tokens
        if isinstance(most, int) and 0 < most < needed:
            raise InputError(
                f"{self.name} has {most:,} positions, too few for a prompt of {prompt:,} tokens and "
                f"{self._new_tokens:,} new ones. Lower {remedy}."
            )

    def opener(self, request: DeviceRequest, feeds: list[Feed], *, as_reference: bool = False) -> Opener:
        choice, home = request.choice, self._model.home
        device = str(home) if choice.is_auto else "cpu" if choice.is_plain_cpu else requested_gpu(request, home)
        if device is None:
            raise DeviceError(f"{self.name} generates in PyTorch, which cannot use {choice} here.")
        if device not in self._loaded:
            start, model = time.perf_counter(), self._model.on(device)
            self._loaded[device] = model, time.perf_counter() - start if isinstance(self._model, NamedModel) else None
        return partial(self._candidate, device)

    def _candidate(self, device: str) -> Candidate:
        (model, seconds), clock, chip = self._loaded[device], TokenClock(), chip_for(device)
        settings, is_training = _settings(model, self._new_tokens), in_training_mode(model)
        random_state = random_state_kept if is_training else contextlib.nullcontext

        def generate(tensors: dict[str, torch.Tensor]) -> None:
            with random_state(), _without_advice():
                clock.start()
                model.generate(**tensors, **settings, streamer=clock)
                synchronize(device)
                clock.stop()

        def placed(feed: Feed) -> dict[str, torch.Tensor]:
            tensors = {name: to_tensor(array).to(device, copy=True) for name, array in feed.items()}
            return {name: each.to(model.dtype) if each.is_floating_point() else each for name, each in tensors.items()}

        details = {
            "device": chip.id if chip else device,
            "recipe": f"generate in {dtype_name(model)}" + ", with plans" * self._has_plans,
            "loaded_in": seconds,
            "notes": ["It is in training mode, where dropout takes time too. Call eval() on it."] * is_training,
        }
        candidate = Candidate(lambda _: [], lambda feed: (generate, (placed(feed),)), details)
        candidate.clock = clock
        return candidate


def _settings(model: Any, new_tokens: int) -> dict[str, Any]:
    """Greedy and of one length, so that every call and every model in a race does the same work."""
    settings = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1}
    settings |= {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    # Whisper starts again from any timestamp that it happens to give.
    return settings | ({"force_unique_generate_call": True} if takes_sound(model.config) else {})


@contextlib.contextmanager
def _without_advice() -> Iterator[None]:
    """transformers would warn in every call that these settings overrule the model's."""
    logger = logging.getLogger("transformers")
    level = logger.level
    logger.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        logger.setLevel(level)
