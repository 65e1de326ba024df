"""A sentence-transformers model's steps after its encoder: read from its files, and added to the ONNX graph."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from hotlap.errors import InputError, brief, import_extra
from hotlap.model.hub import Repository
from hotlap.model.onnx_file import read_graph

OUTPUT = "sentence_embedding"
_TOKEN_STATES = ("last_hidden_state", "token_embeddings")
_POOLINGS = {  # by their older keys, in the order in which they are joined
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "Identity", "Tanh": "Tanh", "ReLU": "Relu", "Sigmoid": "Sigmoid", "GELU": "Erf"}
_LEAST_OPSET = 11


@dataclass(frozen=True)
class Step:
    kind: str
    config: dict[str, Any]
    weights: Path | None = None


@dataclass(frozen=True)
class Embedding:
    steps: list[Step]
    longest: int | None
    lower_case: bool
    prompt: str
    width: int | None
    """That the embedding is cut to."""


def read_embedding(repository: Repository, allow_pickle: bool) -> Embedding | None:
    """None for a model that has no steps after its encoder, as a reranker has not."""

    def refusal(what: str) -> InputError:
        return InputError(
            f"{repository.address} makes its embedding with {what}, which hotlap cannot rebuild from the files. "
            "Load it as a SentenceTransformer, and give that to hotlap.accelerate."
        )

    modules = repository.document("modules.json", list)
    if len(modules) < 2:
        return None
    steps = []
    for at, module in enumerate(modules):
        package, kind, folder = module["type"].partition(".")[0], module["type"].rpartition(".")[2], module["path"]
        allowed = [("Transformer",), ("Pooling",), ("Dense", "Normalize", "Dropout")][min(at, 2)]
        if package != "sentence_transformers" or kind not in allowed or (at == 0 and folder):
            raise refusal(f"the module {module['type']}" + f" in {folder}" * bool(folder))
        if at == 0 or kind == "Dropout":
            continue
        config = repository.document(f"{folder}/config.json")
        if kind != "Normalize" and not config:
            raise InputError(f"{repository.address} has no {folder}/config.json.")
        if any(config.get(key) not in (None, OUTPUT) for key in ("module_input_name", "module_output_name")):
            raise refusal(f"a {kind} module that works on tokens")
        if kind == "Dense" and (_activation(config) not in _ACTIVATIONS or config.get("use_residual")):
            raise refusal("a residual" if config.get("use_residual") else config["activation_function"])
        steps.append(Step(kind, config, _weights(repository, folder, allow_pickle) if kind == "Dense" else None))
    encoder = repository.document("sentence_bert_config.json")
    settings = repository.document("config_sentence_transformers.json")
    prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
    if prompt and not steps[0].config.get("include_prompt", True):
        raise refusal("a prompt that its pooling leaves out")
    if encoder.get("processing_kwargs") or set(encoder.get("modality_config") or ["text"]) != {"text"}:
        raise refusal("a chat template or other settings of its own for the tokenizer")
    if any(encoder.get(key) for key in ("model_args", "tokenizer_args", "config_args", "query_expansion")):
        raise refusal("arguments of its own in sentence_bert_config.json")
    lower_case = bool(encoder.get("do_lower_case"))
    return Embedding(steps, encoder.get("max_seq_length"), lower_case, prompt, settings.get("truncate_dim"))


def _activation(config: dict[str, Any]) -> str:
    name = config.get("activation_function", "torch.nn.Tanh")
    return name.rpartition(".")[2] if name.startswith("torch.nn.") else ""


def _weights(repository: Repository, folder: str, allow_pickle: bool) -> Path:
    safe, pickled = f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"
    if safe in repository.names or pickled not in repository.names:
        return repository.path(safe)
    if not allow_pickle:
        raise InputError(
            f"{repository.address} keeps weights only in a pickle, {pickled}, which can run code. "
            "If you trust its maker, add --allow-pickle (allow_pickle=True)."
        )
    return repository.path(pickled)


def _read_weights(path: Path) -> dict[str, np.ndarray]:
    read = (
        import_extra("torch", "torch").load
        if path.suffix == ".bin"
        else import_extra("safetensors.numpy", "hub").load_file
    )
    try:
        return {name: np.asarray(tensor).astype(np.float32) for name, tensor in read(path).items()}
    except Exception as error:
        raise InputError(f"The weights {path} cannot be read: {brief(error)}") from error


def add_embedding(path: Path, embedding: Embedding) -> None:
    """Make it the model's first output, unless the model has it."""
    model = read_graph(path)
    outputs = list(model.graph.output)
    if any(output.name == OUTPUT for output in outputs):
        return
    states = next((output for output in outputs if output.name in _TOKEN_STATES), None)
    graph = _Graph(model)
    if not states or all(each.name != "attention_mask" for each in model.graph.input) or graph.opset < _LEAST_OPSET:
        raise InputError(
            f"For an embedding, the ONNX file needs an attention_mask, a last_hidden_state and opset {_LEAST_OPSET}."
        )
    pooling, *steps = embedding.steps
    mask = graph.along("Unsqueeze", graph.add("Cast", "attention_mask", to=onnx.TensorProto.FLOAT), 2)
    pooled = [_pooled(graph, mode, states.name, mask) for mode in _modes(pooling.config)]
    value = graph.add("Concat", *pooled, axis=1) if len(pooled) > 1 else pooled[0]
    width = len(pooled) * (pooling.config.get("embedding_dimension") or pooling.config["word_embedding_dimension"])
    for step in steps:
        if step.kind == "Dense":
            value, width = _dense(graph, step, value), step.config["out_features"]
        else:
            length = graph.add("Sqrt", graph.along("ReduceSum", graph.add("Mul", value, value), 1, keepdims=1))
            value = graph.add("Div", value, graph.add("Max", length, np.float32(1e-12)))
    if embedding.width and embedding.width < width:
        value, width = graph.add("Slice", value, *np.array([[0], [embedding.width], [1]], np.int64)), embedding.width
    model.graph.node[-1].output[0] = OUTPUT
    batch = next(each for each in model.graph.input if each.name == "attention_mask").type.tensor_type.shape.dim[0]
    first = onnx.helper.make_tensor_value_info(
        OUTPUT, onnx.TensorProto.FLOAT, [batch.dim_value or batch.dim_param or None, width]
    )
    model.graph.output.insert(0, first)
    path.write_bytes(model.SerializeToString())


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph = model.graph
        self.opset = max(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """An input that is not a name is a constant."""
        name, names = f"embedding/{operator}_{len(self._graph.node)}", []
        for at, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{name}/{at}")
            if not isinstance(value, str):
                self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), names[-1]))
        self._graph.node.append(onnx.helper.make_node(operator, names, [name], name, **attributes))
        return name

    def along(self, operator: str, value: str, axis: int, **attributes: Any) -> str:
        if self.opset >= (18 if operator == "ReduceMax" else 13):
            return self.add(operator, value, np.array([axis], np.int64), **attributes)
        return self.add(operator, value, axes=[axis], **attributes)


def _modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for key, mode in _POOLINGS.items() if config.get(f"pooling_mode_{key}")]
    return [modes] if isinstance(modes, str) else modes or ["mean"]


def _pooled(graph: _Graph, mode: str, states: str, mask: str) -> str:
    """Each but the maximum is a sum of the tokens' states, by weights that hold for padding on either side."""
    if mode == "max":
        padding = graph.add("Mul", graph.add("Sub", np.float32(1), mask), np.finfo(np.float32).min)
        return graph.along("ReduceMax", graph.add("Add", states, padding), 1, keepdims=0)
    if mode not in _POOLINGS.values():
        raise InputError(f"The model pools by '{mode}', which hotlap does not know.")
    weights = mask
    if mode in ("cls", "lasttoken", "weightedmean"):
        places = graph.add("CumSum", mask, np.int64(1), reverse=int(mode == "lasttoken"))
        if mode != "weightedmean":
            places = graph.add("Relu", graph.add("Sub", np.float32(2), places))  # 1 at the first token, then 0
        weights = graph.add("Mul", places, mask)
    total = graph.along("ReduceSum", graph.add("Mul", states, weights), 1, keepdims=0)
    count = graph.add("Max", graph.along("ReduceSum", weights, 1, keepdims=0), np.float32(1e-9))
    return graph.add("Div", total, graph.add("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)


def _dense(graph: _Graph, step: Step, value: str) -> str:
    assert step.weights
    weights = _read_weights(step.weights)
    value = graph.add("MatMul", value, weights["linear.weight"].T.copy())
    if step.config.get("bias", True):
        value = graph.add("Add", value, weights["linear.bias"])
    if (operator := _ACTIVATIONS[_activation(step.config)]) != "Erf":
        return graph.add(operator, value)
    share = graph.add("Add", graph.add("Erf", graph.add("Div", value, np.float32(math.sqrt(2)))), np.float32(1))
    return graph.add("Mul", graph.add("Mul", value, share), np.float32(0.5))
