"""The suite's models and data. Each case is written once to a folder: model.onnx, tuning.npz and held_out.npz.

hotlap and the stock recipes see tuning.npz only. Errors are reported on held_out.npz, which shares no sentence or
photograph with it.
"""

import io
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from hotlap.demo.text import passages
from hotlap.system.settings import cache_root

FOLDER = cache_root().with_name("hotlap-benchmarks")
NAMES = ["minilm", "distilbert", "distilbert-full", "resnet50", "vit", "whisper", "lstm", "mlp"]
NAMES += ["resnet18", "mobilenet", "detr"]
HUB = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "distilbert": ("AutoModelForSequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "whisper": ("WhisperModel", "openai/whisper-tiny"),
    "detr": ("AutoModelForObjectDetection", "facebook/detr-resnet-50"),
}
TIMM = {"resnet18": "resnet18.a1_in1k", "mobilenet": "mobilenetv3_large_100.ra_in1k"}
PIPER = ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
TUNING_PHOTOS = ["astronaut.png", "coffee.png", "rocket.jpg", "ihc.png", "coins.png", "grass.png", "retina.jpg"]
HELD_OUT_PHOTOS = ["chelsea.png", "motorcycle_left.png", "camera.png", "hubble_deep_field.jpg", "brick.png"]

Arrays = dict[str, np.ndarray]


def module(name: str):
    """The case as a PyTorch module that takes its inputs by position and returns one tensor."""
    import torch
    import transformers

    class FirstOutput(torch.nn.Module):
        def __init__(self, inner, keywords=()):
            super().__init__()
            self.inner, self.keywords = inner, keywords

        def forward(self, *inputs):
            if self.keywords:
                return self.inner(**dict(zip(self.keywords, inputs, strict=False)))[0]
            return self.inner(*inputs)[0]

    class Pooled(torch.nn.Module):
        """As sentence-transformers pools and normalises."""

        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, ids, mask, types):
            hidden = self.inner(ids, mask, types)
            weights = mask.unsqueeze(-1).expand(hidden.size()).float()
            return torch.nn.functional.normalize((hidden * weights).sum(1) / weights.sum(1).clamp(min=1e-9))

    class Detections(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, pixels):
            found = self.inner(pixels)
            return found.logits, found.pred_boxes

    torch.manual_seed(0)
    nn = torch.nn
    if name == "mlp":
        return nn.Sequential(nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3)).eval()
    if name == "lstm":
        return FirstOutput(nn.LSTM(32, 128, num_layers=2, batch_first=True)).eval()
    if name == "minilm-pooled":
        return Pooled(module("minilm")).eval()
    if name in (*TIMM, "detr"):
        try:
            import timm
        except ImportError:
            sys.exit(f"Export the {name} case once where timm is installed: python benchmarks/suite_models.py {name}")
    if name in TIMM:
        return timm.create_model(TIMM[name], pretrained=True).eval()
    name = name.removesuffix("-full")
    kind, repo = HUB[name]
    model = getattr(transformers, kind).from_pretrained(repo)
    if name == "detr":
        return Detections(model).eval()
    keywords = ("input_ids", "attention_mask", "token_type_ids") if name in ("minilm", "distilbert") else ()
    return FirstOutput(model.encoder if name == "whisper" else model, keywords).eval()


def tokenize(tokenizer_file: str, texts: list[str], length: int) -> dict[str, np.ndarray]:
    """A BERT-style encoder's three inputs, one row a text, padded or cut to `length`."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.enable_padding(length=length)
    tokenizer.enable_truncation(length)
    rows = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([row.ids for row in rows], np.int64),
        "attention_mask": np.array([row.attention_mask for row in rows], np.int64),
        "token_type_ids": np.array([row.type_ids for row in rows], np.int64),
    }


def _split(arrays: Arrays, tuning: int) -> tuple[Arrays, Arrays]:
    return {k: v[:tuning] for k, v in arrays.items()}, {k: v[tuning:] for k, v in arrays.items()}


def crops(files: list[str], count: int, name: str) -> Arrays:
    import skimage
    from PIL import Image
    from transformers import ImageProcessingMixin

    config, _ = ImageProcessingMixin.get_image_processor_dict(HUB["resnet50" if name in TIMM else name][1])
    rng, made, size = np.random.default_rng(0), [], (640, 480) if name == "detr" else (224, 224)
    for index in range(count):
        photo = Image.open(Path(skimage.data_dir) / files[index % len(files)]).convert("RGB")
        side = int(min(photo.size) * rng.uniform(0.5, 1.0))
        left, top = (int(rng.integers(0, extent - side + 1)) for extent in photo.size)
        pixels = np.asarray(photo.crop((left, top, left + side, top + side)).resize(size)) / 255
        made.append(((pixels - config["image_mean"]) / config["image_std"]).transpose(2, 0, 1))
    return {"pixel_values": np.array(made, np.float32)}


def _long_reviews(lines: list[str]) -> list[str]:
    """As many reviews, each of enough sentences of one opinion to leave no padding."""
    return [" ".join(random.Random(at).sample(lines[at % 2 :: 2], 16)) for at in range(len(lines))]


def _speech(count: int) -> Arrays:
    """Passages read aloud by espeak-ng, as log-mel spectrograms."""
    from scipy.io import wavfile
    from scipy.signal import resample_poly
    from transformers import WhisperFeatureExtractor

    if not shutil.which("espeak-ng"):
        sys.exit("The whisper case needs espeak-ng on PATH.")
    clips = []
    for index, text in enumerate(passages(count)):
        voice = ["en-us", "en-gb", "en-us+f3"][index % 3]
        wav = subprocess.run(["espeak-ng", "-v", voice, "--stdout"], input=text.encode(), capture_output=True).stdout
        rate, audio = wavfile.read(io.BytesIO(wav))
        clips.append(resample_poly(audio / 32768, 16000, rate))
    extractor = WhisperFeatureExtractor.from_pretrained(HUB["whisper"][1])
    return {"input_features": extractor(clips, sampling_rate=16000, return_tensors="np").input_features}


def _phonemes(count: int) -> Arrays:
    """Sentences as Piper's ids, padded to one length. Its noise is scaled by 0, so that answers can be compared."""
    from huggingface_hub import hf_hub_download

    ids = json.loads(Path(hf_hub_download(PIPER[0], f"{PIPER[1]}.json")).read_text("utf-8"))["phoneme_id_map"]
    sentences = dict.fromkeys(each for text in passages(300) for each in text.split(". ") if 30 < len(each) < 90)
    rows = []
    for sentence in list(sentences)[:count]:
        spoken = subprocess.check_output(["espeak-ng", "-q", "--ipa", "-v", "en-us"], input=sentence.encode()).decode()
        sounds = [each for each in "^" + " ".join(spoken.split()) + "." if each in ids]
        rows.append([number for sound in sounds for number in (*ids[sound], *ids["_"])] + ids["$"])
    lengths = np.array([len(row) for row in rows])
    padded = np.array([row + [0] * (lengths.max() - len(row)) for row in rows])
    return {"input": padded, "input_lengths": lengths, "scales": np.float32([[0, 1, 0]] * count)}


def _signals(shape: tuple[int, ...]) -> Arrays:
    """Standardised patches of photographs, for the two models that have no trained weights."""
    import skimage

    photo, rng = skimage.data.camera().astype(np.float32), np.random.default_rng(0)
    photo = (photo - photo.mean()) / photo.std()
    height, width = shape if len(shape) == 2 else (10, shape[0] // 10)
    corners = rng.integers(0, 440, (160, 2))
    return {"x": np.array([photo[y : y + height, x : x + width].reshape(shape) for y, x in corners])}


def data(name: str) -> tuple[Arrays, Arrays]:
    from huggingface_hub import hf_hub_download

    if name == "minilm":
        return _split(tokenize(hf_hub_download(MINILM_ONNX, "tokenizer.json"), passages(160), 128), 96)
    if name == "minilm-full":  # five paragraphs leave no padding
        texts = passages(160)
        joined = [" ".join(random.Random(at).sample(texts[:96] if at < 96 else texts[96:], 5)) for at in range(160)]
        return _split(tokenize(hf_hub_download(MINILM_ONNX, "tokenizer.json"), joined, 128), 96)
    if name == "minilm-pooled":  # whole sentences, of mixed lengths
        sentences = list(dict.fromkeys(each for text in passages(300) for each in text.split(". ")))[:512]
        tokens = tokenize(hf_hub_download(MINILM_ONNX, "tokenizer.json"), sentences, 128)
        return _split(tokens, 384)
    if name.startswith("distilbert"):  # it shares MiniLM's vocabulary
        lines = Path(__file__).with_name("reviews.txt").read_text(encoding="utf-8").splitlines()[1:]
        if name == "distilbert-full":
            lines = _long_reviews(lines[:84]) + _long_reviews(lines[84:])
        tokens = tokenize(hf_hub_download(MINILM_ONNX, "tokenizer.json"), lines, 128)
        del tokens["token_type_ids"]
        return _split(tokens, 84)
    if name in ("resnet50", "vit", "detr", *TIMM):
        return crops(TUNING_PHOTOS, 28 if name == "detr" else 63, name), crops(HELD_OUT_PHOTOS, 30, name)
    if name == "piper":
        return _split(_phonemes(48), 32)
    if name == "whisper":
        return _split(_speech(36), 24)
    return _split(_signals((60, 32) if name == "lstm" else (100,)), 96)


def prepare(name: str) -> Path:
    """The case's folder, built on first use."""
    folder = FOLDER / name
    if (folder / "held_out.npz").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    tuning, held_out = data(name)
    if name in ("minilm", "minilm-full", "piper"):
        from huggingface_hub import hf_hub_download

        published = PIPER if name == "piper" else (MINILM_ONNX, "onnx/model.onnx")
        shutil.copyfile(hf_hub_download(*published), folder / "model.onnx")
    else:
        import torch

        free = {0: "batch", 1: "tokens"} if "input_ids" in tuning else {0: "batch"}
        example = tuple(torch.from_numpy(array[:1]) for array in tuning.values())
        torch.onnx.export(
            module(name), example, folder / "model.onnx", dynamo=False, opset_version=17,
            input_names=list(tuning), output_names=["output", "boxes"][: 1 + (name == "detr")],
            dynamic_axes=dict.fromkeys(tuning, free),
        )  # fmt: skip
    np.savez(folder / "tuning.npz", **tuning)
    np.savez(folder / "held_out.npz", **held_out)
    return folder


if __name__ == "__main__":
    for case in sys.argv[1:] or NAMES:
        print(prepare(case))
