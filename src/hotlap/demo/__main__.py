"""Tune a real sentence encoder on real sentences, or with no network, a small built-in model."""

import shlex
import sys
from pathlib import Path

import numpy as np

from hotlap.cli import app
from hotlap.demo import built_in
from hotlap.demo.text import passages
from hotlap.errors import HotlapError
from hotlap.model.hub import download

REPOSITORY = "hf://Xenova/all-MiniLM-L6-v2"  # it has an ONNX file, so the demo needs no torch


def main() -> None:
    folder = Path("hotlap-demo")
    folder.mkdir(exist_ok=True)
    model, name, samples, texts = REPOSITORY, "minilm", folder / "texts.txt", passages(96)
    try:
        download(f"{REPOSITORY}/onnx/model.onnx")
        samples.write_text("\n".join(texts), encoding="utf-8")
    except HotlapError as error:
        print(f"The demo's model is out of reach, so a small built-in one is tuned instead. {error}", file=sys.stderr)
        model, name, samples = str(built_in.write_model(folder / "built-in.onnx")), "built-in", folder / "texts.npz"
        np.savez(samples, **built_in.encode(texts))  # type: ignore[arg-type]
    arguments = ["tune", model, "--samples", str(samples)]
    arguments += ["-o", str(folder / f"{name}.lap"), *sys.argv[1:]]
    print("$ hotlap", shlex.join(arguments), file=sys.stderr)
    app.main(arguments)


if __name__ == "__main__":
    main()
