"""A repository that has no ONNX file: loaded with transformers or timm, and exported."""

import contextlib
import inspect
import io
from pathlib import Path
from typing import Any

import torch

from hotlap.errors import InputError, import_extra
from hotlap.measure.exports import export_tolerance, judge_within
from hotlap.model.pytorch.conversion import convert
from hotlap.model.pytorch.interface import Call
from hotlap.model.pytorch.isolation import hushed, random_state_kept
from hotlap.model.pytorch.profile import profile_module
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.signature import Signature, ValueSpec
from hotlap.sources.hub import preprocessing as kept
from hotlap.sources.hub.contents import Contents, architecture_of
from hotlap.sources.hub.pretrained import load_pretrained, partly_random


class _ByName(torch.nn.Module):
    """Tensors in, and only the tensors of the result out."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], left_out: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.inputs, self.left_out = model, inputs, left_out

    def forward(self, *tensors: torch.Tensor) -> dict[str, torch.Tensor]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), return_dict=True)
        return {key: value for key, value in result.items() if torch.is_tensor(value) and key not in self.left_out}


def export(contents: Contents, path: Path, allow_code: bool) -> tuple[Preprocessing, list[str]]:
    """Write the checked export. Returns its preprocessing, and notes."""
    with random_state_kept(), hushed(), contextlib.redirect_stderr(io.StringIO()):
        if contents.is_timm:
            module, names = _timm_model(contents), ["pixel_values"]
            preprocessing = kept.timm_preprocessing(contents, module)
            outputs = ["logits" if module.num_classes else "features"]
        else:
            model, left_out = _transformers_model(contents, allow_code)
            preprocessing, offered = _preprocessing(contents, allow_code)
            names = [name for name in inspect.signature(model.forward).parameters if name in offered]
            module, outputs = _ByName(model, names, left_out), None
    signature = Signature(tuple(ValueSpec(name, "tensor(float)", None) for name in names), ())
    feeds = kept.example_feeds(preprocessing, signature)
    calls = [Call(tuple(_tensor(feed[name]) for name in names), {}) for feed in feeds]
    with hushed():
        profile = profile_module(module.eval(), calls, input_names=names, output_names=outputs)
        converted = convert(profile, path, judge_within(export_tolerance(profile)))
    longest, limits = preprocessing.settings.get("longest"), converted.profile.interface.limits.values()
    never_met = longest and all(low == 1 and (high or longest) >= longest for low, high in limits)  # texts are cut
    return preprocessing, list((profile if never_met else converted.profile).notices)


def _tensor(array: Any) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def _preprocessing(contents: Contents, allow_code: bool) -> tuple[Preprocessing, list[str]]:
    """With the inputs that it gives unasked."""
    if contents.kind == "text":
        return kept.text_preprocessing(contents, allow_code)
    preprocessing = kept.media_preprocessing(contents)
    return preprocessing, list(kept.example_feeds(preprocessing, Signature((), ()))[0])


def _transformers_model(contents: Contents, allow_code: bool) -> tuple[torch.nn.Module, tuple[str, ...]]:
    """With the outputs to leave out."""
    transformers, address = import_extra("transformers", "hub"), contents.repository.address
    name = architecture_of(contents.config)
    if contents.runs_code:
        own = [auto for auto, target in contents.config["auto_map"].items() if str(target).endswith(f".{name}")]
        name = own[0] if own else name
    if not name or (contents.embedding and not name.endswith("EncoderModel")):
        name = "AutoModel"  # an embedding comes from the encoder alone, whatever head it was trained with
    kind = getattr(transformers, name, None)
    if kind is None or not (name.startswith("AutoModel") or hasattr(kind, "base_model_prefix")):
        raise InputError(f"{address} is a {name}, which transformers {transformers.__version__} does not have.")
    model, lacks_pooler = load_pretrained(kind, contents, allow_code, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
    return model, ("pooler_output",) if lacks_pooler or contents.embedding else ()


def _timm_model(contents: Contents) -> torch.nn.Module:
    timm = import_extra("timm", "timm")
    model = timm.create_model(f"local-dir:{contents.repository.folder}", pretrained=False, exportable=True)
    state: dict[str, torch.Tensor] = {}
    for file in map(contents.repository.path, contents.weights):
        state |= torch.load(file, "cpu", weights_only=True) if contents.is_pickled else _safetensors(file)
    own = model.state_dict()
    fitting = {key: value for key, value in state.items() if key in own and own[key].shape == value.shape}
    if random := [key for key in model.load_state_dict(fitting, strict=False).missing_keys if "num_batches" not in key]:
        raise partly_random(contents, contents.config["architecture"], random)
    return model.float().eval()


def _safetensors(file: Path) -> dict[str, torch.Tensor]:
    return import_extra("safetensors.torch", "torch").load_file(file)
