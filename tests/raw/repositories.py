"""Tiny Hugging Face folders with random weights, and raw samples for them."""

import json
import random

import numpy as np
from typer.testing import CliRunner

from hotlap.cli.app import app

WORDS = "the a film plot was is very not good bad dull warm funny slow cast story ending café and but".split()  # noqa: SIM905
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def sentences(count, seed=0):
    rng = random.Random(seed)
    return [
        " ".join(rng.choices(WORDS, k=rng.randint(3, 12))).capitalize() + rng.choice([".", ", but slow."])
        for _ in range(count)
    ]


def text_model(folder, architecture="BertForSequenceClassification", **config):
    import torch
    import transformers

    torch.manual_seed(0)
    vocabulary = {word: at for at, word in enumerate([*SPECIAL, *WORDS, ".", ",", "#", '"'])}
    transformers.BertTokenizer(vocab=vocabulary, strip_accents=False).save_pretrained(folder)
    settings = {"max_position_embeddings": 48, "initializer_range": 0.3, "id2label": {0: "Bad", 1: "Good"}} | config
    model = getattr(transformers, architecture)(
        transformers.BertConfig(vocab_size=len(vocabulary), **SMALL, **settings)
    )
    model.save_pretrained(folder)
    return folder


def picture_model(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"})
    transformers.ResNetForImageClassification(config).save_pretrained(folder)
    settings = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": 32, "crop_pct": 0.875, "resample": 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def sound_model(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    convolutions = {"conv_dim": [8, 8], "conv_kernel": [40, 8], "conv_stride": [20, 8]}
    positions = {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=6, **SMALL, **convolutions, **positions)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=False).save_pretrained(folder)
    return folder


def picture(seed, size=(56, 40)):
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def tone(seconds, rate, pitch=300):
    time = np.arange(round(seconds * rate)) / rate
    return (0.4 * np.sin(2 * np.pi * pitch * time) * np.sin(np.pi * time / seconds)).astype(np.float32)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def command(*words, status=0):
    done = CliRunner().invoke(app, [*map(str, words), "--json"], catch_exceptions=False)
    assert done.exit_code == status, done.output
    return json.loads(done.stdout)


def run(model, samples, output, *flags):
    command("run", model, "--samples", samples, "-o", output, *flags)
    with np.load(output) as arrays:
        return dict(arrays)


def logits_by_transformers(folder, texts):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    longest = model.config.max_position_embeddings
    with torch.no_grad():
        return model(
            **tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        ).logits.numpy()
