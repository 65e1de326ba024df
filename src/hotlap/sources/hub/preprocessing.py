"""A repository's tokenizer or processor, as the data that a plan keeps."""

import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hotlap.errors import InputError, import_extra
from hotlap.model.raw.preprocessing import Preprocessing
from hotlap.model.raw.processors import plain_settings
from hotlap.model.signature import Feed, Signature
from hotlap.sources.hub.contents import Contents

_ANY = Signature((), ())
_NO_LIMIT = 1_000_000  # transformers writes 1e30 for none
_POSITIONS_AFTER_PADDING = re.compile("roberta|camembert|mpnet|longformer|data2vec|ibert|xmod|luke")
_TEXTS = ["A plain sentence.", " Ünïcode,  CAPITALS & 東京: don't stop 12.5%!", ("Is it a pair?", "It is one.")]


def text_preprocessing(
    contents: Contents, allow_code: bool, length: int | None = None
) -> tuple[Preprocessing, list[str]]:
    """With the inputs that the tokenizer gives, if it says. `length` is the model's, if that is fixed."""
    library, embedding = import_extra("tokenizers", "hub"), contents.embedding
    tokenizer, facts = _as_stored(contents) or _through_transformers(contents, allow_code)
    limits = [facts.get("model_max_length"), _most_positions(contents.config), length]
    limits[0] = embedding.longest if embedding and embedding.longest else limits[0]
    longest = min((int(limit) for limit in limits if limit and 0 < limit < _NO_LIMIT), default=None)
    tokenizer.no_truncation()
    if longest:
        tokenizer.enable_truncation(longest, direction=facts.get("truncation_side", "right"))
    pad = facts.get("pad_token") or (tokenizer.padding or {}).get("pad_token")
    pad = pad["content"] if isinstance(pad, dict) else pad
    if (pad_id := tokenizer.token_to_id(pad) if pad else None) is None:
        pad_id = contents.config.get("pad_token_id") or 0
    side = facts.get("padding_side", "right")
    tokenizer.enable_padding(
        direction=side, pad_id=pad_id, pad_token=tokenizer.id_to_token(pad_id) or "", length=length
    )
    if embedding and embedding.lower_case:
        earlier = [tokenizer.normalizer] if tokenizer.normalizer else []
        tokenizer.normalizer = library.normalizers.Sequence([library.normalizers.Lowercase(), *earlier])
    settings = {"longest": longest, "prompt": embedding.prompt if embedding else ""}
    return Preprocessing("text", settings, tokenizer.to_str(), contents.classes), facts.get("model_input_names", [])


def _most_positions(config: dict[str, Any]) -> int | None:
    positions = config.get("max_position_embeddings")
    return positions - 2 if positions and _POSITIONS_AFTER_PADDING.search(config.get("model_type", "")) else positions


def _as_stored(contents: Contents) -> tuple[Any, dict[str, Any]] | None:
    """Beside an ONNX file, transformers is needed only where its own settings overrule tokenizer.json."""
    repository = contents.repository
    if not contents.onnx or "tokenizer.json" not in repository.names:
        return None
    facts = repository.document("special_tokens_map.json") | repository.document("tokenizer_config.json")
    stored = repository.document("tokenizer.json")
    for key, part, its_key in (
        ("do_lower_case", "normalizer", "lowercase"),
        ("strip_accents", "normalizer", "strip_accents"),
        ("tokenize_chinese_chars", "normalizer", "handle_chinese_chars"),
        ("add_prefix_space", "pre_tokenizer", "add_prefix_space"),
    ):
        if key in facts and (stored.get(part) or {}).get(its_key, facts[key]) != facts[key]:
            return None
    return import_extra("tokenizers", "hub").Tokenizer.from_str(json.dumps(stored)), facts


def _through_transformers(contents: Contents, allow_code: bool) -> tuple[Any, dict[str, Any]]:
    repository = contents.repository
    if "auto_map" in repository.document("tokenizer_config.json") and not allow_code:
        raise InputError(f"{repository.address} has its own code for its tokenizer. If you trust it, add --allow-code.")
    theirs = import_extra("transformers", "hub").AutoTokenizer.from_pretrained(
        repository.folder, local_files_only=True, trust_remote_code=allow_code
    )
    if not hasattr(theirs, "backend_tokenizer"):
        raise InputError(f"The {type(theirs).__name__} of {repository.address} is Python code, which no plan can keep.")
    if not set(theirs.get_vocab()) - set(theirs.all_special_tokens):  # transformers makes one up from no files
        raise InputError(f"{repository.address} lacks its tokenizer's vocabulary. Save it with save_pretrained.")
    expected = [theirs(*([text] if isinstance(text, str) else text))["input_ids"] for text in _TEXTS]
    tokenizer = import_extra("tokenizers", "hub").Tokenizer.from_str(theirs.backend_tokenizer.to_str())
    if [tokenizer.encode(*([text] if isinstance(text, str) else text)).ids for text in _TEXTS] != expected:
        raise InputError(
            f"The {type(theirs).__name__} of {repository.address} has steps in Python, which no plan can keep."
        )
    keys = ("model_max_length", "pad_token", "padding_side", "truncation_side", "model_input_names")
    return tokenizer, {key: getattr(theirs, key) for key in keys}


def media_preprocessing(contents: Contents) -> Preprocessing:
    """For pictures or sound, with one of transformers' processors."""
    transformers, repository = import_extra("transformers", "hub"), contents.repository
    if "auto_map" in contents.processor:
        raise InputError(f"{repository.address} has its own code for its processor, which no plan can keep.")
    options = {"local_files_only": True, "trust_remote_code": False}
    if contents.kind == "sound":
        theirs = transformers.AutoFeatureExtractor.from_pretrained(repository.folder, **options)
    else:
        import_extra("PIL.Image", "hub")
        theirs = transformers.AutoImageProcessor.from_pretrained(repository.folder, backend="pil", **options)
    settings = {"processor": type(theirs).__name__, "arguments": plain_settings(json.loads(theirs.to_json_string()))}
    if contents.kind == "sound":
        return Preprocessing("sound", settings, classes=contents.classes)
    ours = Preprocessing(
        "pictures", settings | {"grey": contents.config.get("num_channels") == 1}, "", contents.classes
    )
    return _checked(ours, lambda picture: theirs([picture], return_tensors="np")["pixel_values"], contents)


def timm_preprocessing(contents: Contents, module: Any) -> Preprocessing:
    from PIL import Image

    data = import_extra("timm.data", "timm")
    config = data.resolve_model_data_config(module)
    crop = {
        "size": list(config["input_size"][1:]),
        "share": config["crop_pct"],
        "squash": config["crop_mode"] == "squash",
        "resample": int(Image.Resampling[config["interpolation"].upper()]),
        "mean": list(config["mean"]),
        "std": list(config["std"]),
    }
    classes = contents.classes
    if not classes and (subset := data.infer_imagenet_subset(module)):
        known = data.ImageNetInfo(subset)
        classes = [known.index_to_description(at) for at in range(known.num_classes())]
    transform = data.create_transform(**config, is_training=False)
    ours = Preprocessing("pictures", {"crop": crop, "grey": config["input_size"][0] == 1}, classes=classes)
    return _checked(ours, lambda picture: transform(picture).numpy()[None], contents)


def _checked(ours: Preprocessing, theirs: Callable[[Any], np.ndarray], contents: Contents) -> Preprocessing:
    for picture in _pictures():
        found = ours.encode([("A test picture", picture)], _ANY)["pixel_values"]
        expected = theirs(picture.convert("L") if ours.settings["grey"] else picture)
        if found.shape != expected.shape or not np.allclose(found, expected, atol=1e-5):
            raise InputError(f"{contents.repository.address} prepares its pictures in a way that no plan can keep.")
    return ours


def _pictures() -> list[Any]:
    from PIL import Image

    rng = np.random.default_rng(0)
    coarse = (Image.fromarray(rng.integers(0, 256, (9, 9, 3), np.uint8)) for _ in range(3))
    sizes = [(320, 240), (233, 377), (150, 150)]
    return [each.resize(size, Image.Resampling.BILINEAR) for each, size in zip(coarse, sizes, strict=True)]


def example_feeds(preprocessing: Preprocessing, signature: Signature) -> list[Feed]:
    """Calls to export with, so that an export holds nothing of the user's samples, and serves for any."""
    if preprocessing.kind == "text":
        short, odd, pair = (("A test text", text) for text in _TEXTS)
        long = ("A test text", " ".join(["The quick brown fox jumps over the lazy dog."] * 4))
        batches = [[short, odd], [odd, long, short], [pair], [short]]
        has_mask = "attention_mask" in signature.input_names
        return [preprocessing.encode(batch if has_mask else batch[:1], signature) for batch in batches]
    if preprocessing.kind == "pictures":
        return [preprocessing.encode([("A test picture", picture)], signature) for picture in _pictures()]
    rng, rate = np.random.default_rng(0), preprocessing.settings["arguments"]["sampling_rate"]
    clips = [0.1 * rng.standard_normal(int(seconds * rate), np.float32) for seconds in (0.5, 0.71, 1.0)]
    return [
        preprocessing.encode([("A test clip", {"array": clip, "sampling_rate": rate})], signature) for clip in clips
    ]
