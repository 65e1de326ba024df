"""A model's encoder, and one call of its decoder, as ONNX graphs.

All arithmetic comes from the model's own code, its masks and positions too. Only attention over the cache is replaced,
through transformers' interface for attention, by an operator that says which layer's keys and values it keeps.
"""

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import sdpa_mask
from transformers.modeling_outputs import BaseModelOutput

from hotlap.errors import import_extra
from hotlap.model.pytorch.assumptions import nothing_assumed, refuse_assumptions
from hotlap.model.pytorch.exporters import capturing
from hotlap.native.decoder import DECODER, ENCODED, ENCODER, MASK, POSITIONS, SOURCE, SOURCE_MASK, TOKENS, WANTED
from hotlap.native.frontend.cached import DOMAIN
from hotlap.native.views import Unsupported

PREFIX = "model."
"""Of a weight's name in the graphs."""
_ATTENTION, _OPSET = "hotlap", 20
_LOWEST = torch.finfo(torch.float32).min
_WANTED, _BATCH, _NEW, _PAST, _SOURCE = 2, 3, 5, 6, 7  # unlike each other, so that the exporter ties none together
_HARMLESS = {"dropout", "sliding_window", "position_ids", "use_cache", "cache_position", "return_dict", "is_causal"}
"""Arguments of attention that are for other implementations, or that the mask already holds."""


@dataclass
class _Seen:
    """In the call that is being captured."""

    updated: tuple["_Layer", tuple[Any, ...], tuple[Any, ...]] | None = None
    """The layer that attention is about to read, what it was given, and what it handed back."""
    attended: int = 0
    biases: list[tuple[Any, Any, Any]] = field(default_factory=list)


_seen = _Seen()  # `capturing` holds a lock


class _Layer(DynamicLayer):
    """It has a length, and what it hands back has only the right shape."""

    def __init__(self, number: int, count: int, length: Any, is_cross: bool, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.number, self.count, self.length, self.is_cross = number, count, length, is_cross

    def update(self, keys: Any, values: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self.length = self.length + keys.shape[2]
        whole = tuple(x.new_full((*x.shape[:2], self.length, x.shape[3]), torch.nan) for x in (keys, values))
        _seen.updated = self, (keys, values), whole
        return whole

    def get_seq_length(self) -> Any:
        return self.length


def _mask(*args: Any, **kwargs: Any) -> Any:
    return sdpa_mask(*args, **kwargs | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False})


def _bias(mask: Any, position_bias: Any) -> Any:
    """What is added to the scores. Layers that are given the same share it."""
    for known_mask, known_bias, bias in _seen.biases:
        if known_mask is mask and known_bias is position_bias:
            return bias
    bias = 0.0 if position_bias is None else position_bias
    if mask is not None:
        bias = torch.where(mask, bias, _LOWEST) if mask.dtype == torch.bool else mask + bias
    _seen.biases.append((mask, position_bias, bias := bias if torch.is_tensor(bias) else None))
    return bias


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, scaling: float | None = None, **others: Any
) -> tuple[Any, None]:
    bias, scale = _bias(attention_mask, others.pop("position_bias", None)), scaling or query.shape[-1] ** -0.5
    if unknown := [name for name, each in others.items() if name not in _HARMLESS and each not in (None, False)]:
        raise Unsupported(f"its attention takes {unknown[0]}")
    updated, _seen.updated = _seen.updated, None
    if attention_mask is None and others.get("is_causal", getattr(module, "is_causal", False)):
        raise Unsupported("its attention is causal without a mask")
    if not updated:
        scores = query @ key.transpose(2, 3) * scale
        return (torch.softmax(scores if bias is None else scores + bias, -1) @ value).transpose(1, 2), None
    (layer, new, whole), _seen.attended = updated, _seen.attended + 1
    if key is not whole[0] or value is not whole[1]:
        raise Unsupported("it computes with its cache before attention")
    if layer.window not in (None, others.get("sliding_window")):
        raise Unsupported("its cache drops keys that its mask does not hide")
    settings: dict[str, Any] = {"layer": layer.number, "is_cross": int(layer.is_cross), "scale": float(scale)}
    settings["layout"] = [layer.count, int(key.shape[1]), int(key.shape[3]), int(value.shape[3])]
    shape = (query.shape[0], query.shape[2], query.shape[1], value.shape[3])
    inputs = (query, *new, *([] if bias is None else [bias]))
    name = f"{DOMAIN}::CachedAttention"
    return torch.onnx.ops.symbolic(name, inputs, settings, dtype=query.dtype, shape=shape, version=1), None


def parameters_of(model: Any) -> set[str]:
    return set(inspect.signature(model.forward).parameters)


def cache_keyword(model: Any) -> str:
    """transformers has had both."""
    return "cache" if "cache" in parameters_of(model) else "past_key_values"


def decoder_arguments(model: Any, given: dict[str, Any]) -> dict[str, Any]:
    """`forward`'s, from those that a decoder's graph takes."""
    if model.config.is_encoder_decoder:
        named = {"decoder_input_ids": TOKENS, "decoder_attention_mask": MASK, "attention_mask": SOURCE_MASK}
        arguments = {"encoder_outputs": BaseModelOutput(last_hidden_state=given[ENCODED])}
    else:
        named, arguments = {"input_ids": TOKENS, "attention_mask": MASK, "position_ids": POSITIONS}, {}
    taken = parameters_of(model)
    return arguments | {name: given[ours] for name, ours in named.items() if name in taken and ours in given}


def _decoded(model: Any, given: dict[str, Any]) -> Any:
    def cache(length: Any, is_cross: bool) -> Any:
        made = DynamicCache(config=model.config.get_text_config(decoder=True))
        if not all(isinstance(layer, DynamicLayer) for layer in made.layers):
            raise Unsupported("it has a state other than keys and values")
        windows = [None if is_cross else getattr(layer, "sliding_window", None) for layer in made.layers]
        made.layers = [_Layer(number, len(windows), length, is_cross, each) for number, each in enumerate(windows)]
        return made

    past = cache(given[MASK].shape[1] - given[TOKENS].shape[1], False)
    past = EncoderDecoderCache(past, cache(0, True)) if ENCODED in given else past
    head = model.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0].index_select(1, given[WANTED])):
        logits = model.forward(**decoder_arguments(model, given), **{cache_keyword(model): past}, use_cache=True).logits
    if _seen.attended != len(past) * (1 + (ENCODED in given)):
        raise Unsupported("its attention does not go through transformers' interface")
    return logits


def _encoded(model: Any, given: dict[str, Any]) -> Any:
    return model.get_encoder()(given[SOURCE], attention_mask=given[SOURCE_MASK]).last_hidden_state


def capture(model: Any, source: torch.Tensor | None) -> dict[str, ir.Model]:
    """The encoder and the decoder of a private copy in float32. `source` is an input of the encoder, if it has one."""
    import_extra("onnxscript", "torch")
    AttentionInterface.register(_ATTENTION, _attention)
    AttentionMaskInterface.register(_ATTENTION, _mask)

    def ones(*shape: int) -> torch.Tensor:
        return torch.ones(shape, dtype=torch.int64)

    given, inputs = {TOKENS: ones(_BATCH, _NEW), MASK: ones(_BATCH, _PAST + _NEW)}, {}
    given[WANTED] = ones(_WANTED)
    if source is None:
        given[POSITIONS] = ones(_BATCH, _NEW)
    else:
        source = torch.cat([source[:1].float()] * _BATCH) if source.is_floating_point() else ones(_BATCH, _SOURCE)
        inputs = {SOURCE: source, SOURCE_MASK: ones(_BATCH, source.shape[-1])}
        with torch.no_grad():
            given |= {ENCODED: _encoded(model, inputs), SOURCE_MASK: inputs[SOURCE_MASK]}
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    before = {key: config._attn_implementation for key, config in configs.items()}
    try:
        for config in configs.values():
            config._attn_implementation = _ATTENTION
        encoder = {ENCODER: _export(model, _encoded, inputs)} if inputs else {}
        return encoder | {DECODER: _export(model, _decoded, given)}
    finally:
        for key, config in configs.items():
            config._attn_implementation = before[key]


class _Call(torch.nn.Module):
    def __init__(self, model: Any, function: Callable[[Any, dict[str, Any]], Any], names: list[str]) -> None:
        super().__init__()
        self.model, self.function, self.names = model, function, names

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        _seen.__init__()  # type: ignore[misc]
        try:
            return self.function(self.model, dict(zip(self.names, tensors, strict=True)))
        finally:
            _seen.__init__()  # type: ignore[misc]


def _export(model: Any, function: Callable[[Any, dict[str, Any]], Any], given: dict[str, Any]) -> ir.Model:
    names, tensors = list(given), tuple(given.values())
    shapes = (tuple(dict.fromkeys(range(each.ndim), torch.export.Dim.AUTO) for each in tensors),)
    with capturing(), nothing_assumed():
        program = torch.export.export(_Call(model, function, names), tensors, dynamic_shapes=shapes, strict=False)
        refuse_assumptions(program)
        _refuse_conditions_on_sizes(program)
        made: ir.Model = torch.onnx.export(
            program, verbose=False, opset_version=_OPSET, input_names=names, output_names=["result"], optimize=False
        ).model
        _tidy(made)
    return made


def _refuse_conditions_on_sizes(program: torch.export.ExportedProgram) -> None:
    """The graph holds the branches that the example took, which every other size must take too."""
    sizes = [size for node in program.graph.find_nodes(op="placeholder") for size in node.meta["val"].shape]
    symbols = next(size.node.shape_env for size in sizes if isinstance(size, torch.SymInt))
    conditions = [each.expr for each in (*symbols.guards, *symbols.deferred_runtime_asserts.get(None, ()))]
    examples = getattr(symbols, "backed_var_to_val", None) or symbols.var_to_val
    for batch, new, past, source in itertools.product((2, 1009), (2, 8191), (0, 1, 1 << 24), (2, 1 << 20)):
        tried = {_BATCH: batch, _NEW: new, _PAST + _NEW: past + new, _SOURCE: source, _WANTED: new}
        values = {symbol: tried.get(int(size), size) for symbol, size in examples.items()}
        if not all(condition.subs(values) for condition in conditions):
            raise Unsupported("it computes otherwise for some lengths or batches")


def _tidy(model: ir.Model) -> None:
    """Weights keep their names: folding would make a transposed copy of each."""
    from onnxscript.optimizer import fold_constants

    data = [each for each in model.graph.inputs if each.name in (TOKENS, SOURCE, ENCODED)]
    for node in model.graph:
        # Of equal sizes the exporter reads any. The layers must read the data's, since they are not given the masks.
        if node.op_type == "Shape" and (read := node.inputs[0]) and read.is_graph_input() and read.name != WANTED:
            axis, end = (node.attributes.get_int(name, 0) for name in ("start", "end"))
            alike = [each for each in data if end == axis + 1 < 3 and (not axis or each.shape[1] == read.shape[1])]  # type: ignore[index]
            node.replace_input_with(0, [*alike, read][0])
        turned = node.inputs[1].producer() if node.op_type == "MatMul" and node.inputs[1] else None
        weights = turned.inputs[0] if turned and turned.op_type == "Transpose" else None
        if weights and weights.is_initializer() and len(weights.shape or ()) == 2:
            node.domain, node.op_type, node.outputs[0].dtype = DOMAIN, "Linear", ir.DataType.FLOAT
            node.replace_input_with(1, weights)
    model.opset_imports[DOMAIN] = 1
    for _ in range(2):
        passes.RemoveUnusedNodesPass()(model)
        fold_constants(model, onnx_shape_inference=True)
    passes.RemoveUnusedNodesPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.NameFixPass()(model)
