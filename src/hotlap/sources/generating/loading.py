"""A generating model with its tokenizer or feature extractor: the user's own objects, or a repository's."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from hotlap.errors import DeviceError, HotlapError, InputError, brief, import_extra
from hotlap.model.hub import Repository
from hotlap.model.pytorch.isolation import device_of, hushed, random_state_kept
from hotlap.sources.generating import is_pipeline
from hotlap.sources.hub.contents import has_tokenizer, read_weights
from hotlap.sources.hub.pretrained import load_pretrained
from hotlap.system.runtimes import switch_telemetry_off
from hotlap.system.settings import StrPath


def takes_sound(config: Any) -> bool:
    return config.model_type == "whisper"


class GivenModel:
    """A model or a pipeline, which is used as it is."""

    def __init__(self, given: Any) -> None:
        self._pipeline = given if is_pipeline(given) else None
        self._model = given.model if self._pipeline else given
        self.name, self.config = type(self._model).__name__, self._model.config
        self.home = device_of(self._model) or torch.device("cpu")
        if self._model.main_input_name != "input_ids" and not takes_sound(self.config):
            raise InputError(
                f"{self.name} takes {self._model.main_input_name}. bench generates from text, or with Whisper."
            )

    def on(self, device: str) -> Any:
        if torch.device(device) != self.home:
            raise InputError(f"{self.name} is on {self.home}, and is timed as it is. Move it to {device} first.")
        return self._model

    def processor(self) -> Any:
        part = "feature_extractor" if takes_sound(self.config) else "tokenizer"
        if (own := getattr(self._pipeline, part, None)) is not None:
            return own
        with contextlib.suppress(InputError):
            if origin := self.config.name_or_path:
                return _read_processor(origin, self.config, allow_code=False)
        raise InputError(
            f"{self.name} has no {part.replace('_', ' ')} where it was loaded from. "
            "Give a pipeline, or dicts of its tensors as the samples, with new_tokens=."
        )


class NamedModel:
    """hf://owner/repo or a folder, loaded as `from_pretrained` does by default."""

    def __init__(
        self, name: StrPath, allow_pickle: bool, allow_code: bool, apply_plans: Callable[[Any], Any] | None
    ) -> None:
        switch_telemetry_off()
        self.name, self.home, self._apply_plans = os.fspath(name), torch.device("cpu"), apply_plans
        self._transformers, self._allow_code = import_extra("transformers", "hub"), allow_code
        with _loading(self.name):
            self._contents = read_weights(Repository(self.name), allow_pickle, allow_code)
            self.config = self._transformers.AutoConfig.from_pretrained(
                self._contents.repository.folder, local_files_only=True, trust_remote_code=allow_code
            )

    def on(self, device: str) -> Any:
        model = self._load("auto", device)
        if not self._apply_plans:
            return model
        try:
            self._apply_plans(model)
        except InputError as refusal:
            if model.dtype is torch.float32:
                raise
            try:  # a model that is stored in half precision is often loaded in full
                self._apply_plans(model := self._load(torch.float32, device))
            except InputError:
                raise refusal from None
        return model

    def _load(self, dtype: Any, device: str) -> Any:
        task = "SpeechSeq2Seq" if takes_sound(self.config) else "Seq2SeqLM"
        kind = getattr(self._transformers, f"AutoModelFor{task if self.config.is_encoder_decoder else 'CausalLM'}")
        with _loading(self.name):
            return load_pretrained(kind, self._contents, self._allow_code, dtype=dtype)[0].to(device)

    def processor(self) -> Any:
        repository = self._contents.repository
        if not takes_sound(self.config) and not has_tokenizer(repository):
            raise InputError(f"{self.name} has no tokenizer. Save it beside the model, or leave out --samples.")
        for name in {"preprocessor_config.json", "processor_config.json"}.intersection(repository.names):
            repository.path(name)
        return _read_processor(repository.folder, self.config, self._allow_code)


def _read_processor(origin: StrPath, config: Any, allow_code: bool) -> Any:
    transformers = import_extra("transformers", "hub")
    kind = transformers.AutoFeatureExtractor if takes_sound(config) else transformers.AutoTokenizer
    with _loading(f"The {kind.__name__.removeprefix('Auto')} of {origin}"):
        found = kind.from_pretrained(origin, local_files_only=True, trust_remote_code=allow_code)
    # transformers makes a tokenizer up from no files.
    if not takes_sound(config) and not set(found.get_vocab()) - set(found.all_special_tokens):
        raise InputError(f"{origin} lacks its tokenizer's vocabulary. Save it with save_pretrained.")
    return found


@contextlib.contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with random_state_kept(), hushed(), contextlib.redirect_stderr(io.StringIO()):
            yield
    except HotlapError:
        raise
    except ImportError as error:
        raise DeviceError(f"{what} needs a package that is missing: {brief(error)}") from error
    except Exception as error:  # transformers raises every kind
        raise InputError(f"{what} cannot be loaded: {type(error).__name__}: {brief(error)}") from error
