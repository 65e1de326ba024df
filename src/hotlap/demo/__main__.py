"""Tune a real sentence encoder on real sentences, or with no network, a small built-in model."""

import shlex
import sys
from pathlib import Path

import numpy as np

from hotlap.cli import app
from hotlap.demo import built_in
from hotlap.demo.text import passages, tokenize
from hotlap.errors import HotlapError
from hotlap.model.hub import download

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"


def main() -> None:
    folder = Path("hotlap-demo")
    folder.mkdir(exist_ok=True)
    model, name, texts = f"{REPOSITORY}/onnx/model.onnx", "minilm", passages(96)
    try:
        download(model)
        samples = tokenize(str(download(f"{REPOSITORY}/tokenizer.json")), texts, 128)
    except (HotlapError, ImportError) as error:
        print(f"The demo's model is out of reach, so a small built-in one is tuned instead. {error}", file=sys.stderr)
        model, name = str(built_in.write_model(folder / "built-in.onnx")), "built-in"
        samples = built_in.encode(texts)
    np.savez(folder / "sentences.npz", **samples)  # type: ignore[arg-type]
    arguments = ["tune", model, "--samples", str(folder / "sentences.npz")]
    arguments += ["-o", str(folder / f"{name}.lap"), *sys.argv[1:]]
    print("$ hotlap", shlex.join(arguments), file=sys.stderr)
    app.main(arguments)


if __name__ == "__main__":
    main()
