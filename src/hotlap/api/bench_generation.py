"""Which calls of `hotlap.bench` time `generate`, and what they may ask for."""

import os
from dataclasses import replace
from functools import partial
from typing import Any

from hotlap.analysis.workload import check_whole
from hotlap.errors import InputError, import_extra
from hotlap.model.raw.columns import is_frame
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.raw.samples import is_raw, listed
from hotlap.model.raw.sound import is_clip
from hotlap.model.samples import Samples
from hotlap.sources.generating import generates, is_pipeline
from hotlap.sources.source import InputRequest, Source

INFERENCES, WARMUP_RUNS = 10, 2
_MOST_TOKENS, _MOST_PROMPTS = 1 << 20, 64
_OWN = ("prompt_tokens", "new_tokens", "plans")
_REFUSED = {
    "takes prompts. Give --samples or --prompt-tokens": (
        "shapes",
        "lowest_int_value",
        "highest_int_value",
        "to_inputs",
    ),
    "is timed one call at a time. --batch gives a call several prompts": ("threads", "rate", "max_latency"),
    "has its own weights": ("weights",),
    "runs in PyTorch": ("provider", "options", "memory", "pmode", "vai_config", "cache_path", "compile_cache"),
    "is timed on this machine": ("on",),
}
_FLAGS = {"shapes": "--shape", "options": "--option", "to_inputs": "to_inputs="}


def times_generation(models: list[Any], asked: dict[str, Any]) -> bool:
    """`asked` has the keywords of `hotlap.bench`. Those that do not fit the answer are refused."""
    own = [name for name in _OWN if asked[name] is not None]
    kinds = [generates(model) and (bool(own) or not _is_for_forward(model, asked)) for model in models]
    if not any(kinds):
        if own:
            raise InputError(f"{_flag(own[0])} is for a model that generates, such as GPT-2, T5 or Whisper.")
        return False
    if not all(kinds):
        raise InputError("A model that generates can race only others that do.")
    for reason, names in _REFUSED.items():
        for name in names:
            if asked[name] not in ((1, [1], (1,)) if name == "threads" else (None, {})):
                raise InputError(f"Leave out {_flag(name)}: a model that generates {reason}.")
    for name in ("prompt_tokens", "new_tokens"):
        check_whole(_flag(name), asked[name], 1, _MOST_TOKENS)
    if asked["samples"] is not None and asked["prompt_tokens"]:
        raise InputError("--prompt-tokens is for a generated prompt, not for --samples.")
    if asked["samples"] is None and asked["columns"]:
        raise InputError("--column is for samples that are a table.")
    if asked["plans"] is not None and not (len(models) == 1 and _is_name(models[0])):
        raise InputError(
            "--plans is for one model that is given by name. For an object, call accelerate(model, plans=...) first."
        )
    return True


def open_generating(models: list[Any], asked: dict[str, Any]) -> list[Source]:
    import_extra("torch", "torch")
    from hotlap.api.accelerate import accelerate
    from hotlap.sources.generating.loading import GivenModel, NamedModel
    from hotlap.sources.generating.source import GeneratingSource

    keywords = {name: asked[name] for name in ("plans", "cache_dir", "allow_code")}
    apply_plans = None if asked["plans"] is None else partial(accelerate, **keywords)
    named = partial(NamedModel, allow_pickle=asked["allow_pickle"], allow_code=asked["allow_code"])
    opened = [named(model, apply_plans=apply_plans) if _is_name(model) else GivenModel(model) for model in models]
    sources = [
        GeneratingSource(each, asked["prompt_tokens"], asked["new_tokens"], bool(apply_plans)) for each in opened
    ]
    names = [source.name for source in sources]
    for number, source in enumerate(sources, 1):  # as when a model races its accelerated twin
        source.name += f" #{number}" * (names.count(source.name) > 1)
    return list(sources)


def prompts_for(models: list[Source], inputs: InputRequest, count: int) -> list[Samples]:
    """Each by its own tokenizer. Every prompt is run once to warm up, so no more are read than `count` calls take."""
    inputs = replace(inputs, samples=listed(inputs.samples), most=min(count, _MOST_PROMPTS))
    return [model.read_calls(inputs) for model in models]


def _is_name(model: Any) -> bool:
    return isinstance(model, str | os.PathLike)


def _is_for_forward(model: Any, asked: dict[str, Any]) -> bool:
    """A module that is given tensors or their shapes is timed as any other module is."""
    if _is_name(model) or is_pipeline(model):
        return False
    if asked["shapes"] or asked["to_inputs"]:
        return True
    samples = asked["samples"]
    if samples is None or is_clip(samples) or is_frame(samples):
        return False
    if _is_name(samples) and os.fspath(samples).lower().endswith((".npy", ".npz")):
        return True
    return not ((_is_name(samples) or isinstance(samples, list | tuple)) and is_raw(samples, Preprocessing("text")))


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")
