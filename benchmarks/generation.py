"""`generate` under hotlap, beside llama.cpp, CTranslate2, ONNX Runtime GenAI and OpenVINO GenAI.

Usage: scripts/benchmark generation race [--model smollm2|flan-t5|whisper] [--peers PYTHON] [--engines NAME...]
       scripts/benchmark generation memory [--model ...]

flan-t5 and whisper are raced against CTranslate2 alone. whisper needs espeak-ng, and smollm2 a C compiler.
OpenVINO's converter needs an older transformers, so the peers get an environment of their own:
    python -m venv peers
    peers/bin/pip install torch==2.13.0
    peers/bin/pip install ctranslate2 onnxruntime-genai onnx onnx-ir openvino-genai nncf gguf
    peers/bin/pip install "transformers<5.16" requests sentencepiece
    peers/bin/pip install --no-deps optimum optimum-intel  # their dependencies would replace torch
    CMAKE_ARGS=-DGGML_NATIVE=ON peers/bin/pip install --no-binary llama-cpp-python llama-cpp-python

Quality: each engine is fed the greedy tokens of transformers in fp32, one step at a time, on held-out prompts.
Speed: at batch 1, each engine in a process of its own, in shuffled rounds. The time to the first token is that of a
call for one token, and the steps are what a whole call takes beyond it. Ratios are medians of the rounds' ratios.
"""

import argparse
import contextlib
import hashlib
import io
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from generation_bandwidth import Bandwidth
from interleave import check

from hotlap.hardware.cpu import cpu_info
from hotlap.system.settings import cache_root

HERE = Path(__file__).parent
PROMPT_TOKENS, TUNING_PROMPTS, SPOKEN_WORDS = 128, 5, 45
SOURCE, HOTLAP, Q8_0 = "transformers:fp32", "hotlap:default", "llama.cpp:Q8_0"
PEERS = {
    "llama.cpp": ["F32", "F16", "Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"],
    "ctranslate2": ["float32", "float32-mkl", "int8"],
    "onnxruntime-genai": ["fp32", "int8", "int4-mixed", "int4"],
    "openvino-genai": ["fp32", "fp16", "int8", "int4"],
}
# MKL's integer kernels are several times slower on AMD's CPUs than CTranslate2's own choice, and would fill the run.
ONLY_BY_NAME = ["ctranslate2:int16-mkl", "ctranslate2:int8-mkl"]
# A peer's quality counts as equal up to this much more KL, since a few hundred positions cannot tell such two apart.
EQUAL_RATIO, ROUNDING_KL = 1.1, 1e-6


class Model(NamedTuple):
    repository: str
    kind: str
    new_tokens: int
    beams: int
    peers: tuple[str, ...]
    least_speedup: float


MODELS = {
    "smollm2": Model("HuggingFaceTB/SmolLM2-135M-Instruct", "chat", 64, 1, tuple(PEERS), 3),
    "flan-t5": Model("google/flan-t5-small", "text", 64, 1, ("ctranslate2",), 2.5),
    # Five beams are the default of the pipeline and of CTranslate2. Every clip has more than 40 tokens of speech.
    "whisper": Model("openai/whisper-tiny", "speech", 40, 5, ("ctranslate2",), 2.5),
}


def speak(text):
    import soundfile
    import soxr

    words = " ".join(text.split()[:SPOKEN_WORDS]).encode()
    wav = subprocess.run(["espeak-ng", "--stdout"], input=words, capture_output=True, check=True).stdout
    return soxr.resample(*soundfile.read(io.BytesIO(wav), dtype="float32"), 16000)


def tokenize(model, texts):
    """Each text loses words from its end, and keeps the special tokens around it."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model.repository)
    if model.kind == "text":
        prompts = tokenizer(texts, truncation=True, max_length=PROMPT_TOKENS).input_ids
    else:
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": "TEXT"}], add_generation_prompt=True, tokenize=False
        )
        before, after = (tokenizer.encode(part) for part in chat.split("TEXT"))
        prompts = [(before + tokenizer.encode(text))[: PROMPT_TOKENS - len(after)] + after for text in texts]
    assert all(len(prompt) == PROMPT_TOKENS for prompt in prompts)
    return np.array(prompts, np.int64)


def prepare_inputs(name, cache):
    """The folder for this model. Its name changes with the inputs, so that no figure outlives them."""
    model, texts = MODELS[name], (HERE / "generation_prompts.txt").read_text(encoding="utf-8").splitlines()[1:]
    key = json.dumps([texts, PROMPT_TOKENS, TUNING_PROMPTS, SPOKEN_WORDS, model.new_tokens])
    folder = cache.resolve() / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
    if not (folder / "held_out.npz").exists():
        folder.mkdir(parents=True, exist_ok=True)
        items = [speak(text) for text in texts] if model.kind == "speech" else tokenize(model, texts)
        np.savez(folder / "tuning.npz", *items[:TUNING_PROMPTS])
        np.savez(folder / "held_out.npz", *items[TUNING_PROMPTS:])
    return folder


class EngineError(Exception):
    pass


class Contestant:
    """One engine at one precision."""

    def __init__(self, name, job, peers):
        self.name, (self.engine, precision) = name, name.split(":")
        self.python = peers if self.engine in PEERS else sys.executable
        # hotlap tunes for the calls that it is shown.
        stem = f"{self.engine}-{precision}" + (f"-{job['beams']}-{job['threads']}" if self.engine == "hotlap" else "")
        self.path, self.log = Path(job["folder"], stem), Path(job["folder"], f"{stem}.log")
        self.job = job | {"engine": self.engine, "precision": precision, "log": str(self.log)}
        self.first, self.whole = [], []

    @contextlib.contextmanager
    def worker(self):
        command = [self.python, HERE / "generation_engines.py", json.dumps(self.job)]
        with (
            self.log.open("w") as log,
            psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as self.process,
        ):
            yield

    def ask(self, *request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        reply = json.loads(self.process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            raise EngineError(f"{request[0]} failed: {reply['error']} (see {self.log})")
        return reply["value"]

    def convert(self, again):
        if self.engine == "transformers" or (self.path.exists() and not again):
            return
        print(f"Preparing {self.name}", file=sys.stderr, flush=True)
        unfinished = Path(f"{self.path}.unfinished")
        for stale in (self.path, unfinished):
            shutil.rmtree(stale, ignore_errors=True)
        with self.worker():
            self.ask("convert", str(unfinished))
        unfinished.rename(self.path)

    def assess(self):
        """A peer's figures are kept with its converted model. hotlap's change with its code."""
        kept = self.path / "assessment.json"
        if self.engine in PEERS and kept.exists():
            self.quality, self.build = json.loads(kept.read_bytes())
            return
        try:
            self.quality = None if self.name == SOURCE else self.ask("quality")
        except EngineError as error:
            print(f"{self.name} has no quality figures: {error}")
            self.quality = None
        self.build = self.ask("build")
        if self.engine in PEERS and self.quality:
            kept.write_text(json.dumps([self.quality, self.build]), encoding="utf-8")

    def take_turn(self, number):
        # The first call wakes the threads and is not counted. The short ones are noisier, so there are two.
        _, before, whole, after = self.ask("time", number, [1, 1, self.job["new_tokens"], 1])
        self.first.append((before + after) / 2)
        self.whole.append(whole)
        self.wait_until_quiet()

    def wait_until_quiet(self):
        """Idle threads spin for a while, on the cores that the next engine needs."""
        for _ in range(40):
            used = sum(self.process.cpu_times()[:2])
            time.sleep(0.05)
            if sum(self.process.cpu_times()[:2]) == used:
                return
        print(f"{self.name} stays busy while it is idle, which slows the others.")

    @property
    def step(self):
        return [(w - f) / (self.job["new_tokens"] - 1) for f, w in zip(self.first, self.whole, strict=True)]

    def speed(self, other, figure):
        return statistics.median(b / a for a, b in zip(getattr(self, figure), getattr(other, figure), strict=True))

    def median(self, figure):
        return statistics.median(getattr(self, figure))


def names(model, options):
    every = [SOURCE, HOTLAP, *(f"{peer}:{precision}" for peer in model.peers for precision in PEERS[peer])]
    if not options.engines:
        print(f"Raced only when --engines names them: {' '.join(ONLY_BY_NAME)}")
    chosen = []
    for wanted in options.engines or every:
        matches = (
            [wanted] if wanted in every + ONLY_BY_NAME else [each for each in every if each.startswith(f"{wanted}:")]
        )
        if not matches:
            sys.exit(f"There is no {wanted} for this model. Choose from: {' '.join(every + ONLY_BY_NAME)}")
        chosen += matches
    return list(dict.fromkeys(chosen + [f"hotlap:{tolerance}" for tolerance in options.tolerances]))


def print_table(field):
    print(f"\n{'':29}first token  tokens/s  whole call  spread  speed-up   KL, nats  same top")
    for each in field.values():
        low, _, high = statistics.quantiles(each.whole, method="inclusive")
        speedup = f"{each.speed(field[SOURCE], 'whole'):.2f}×" if SOURCE in field else "-"
        kl, top = (f"{each.quality['kl']:.2g}", f"{each.quality['top']:.1%}") if each.quality else ("-", "-")
        print(
            f"{each.name:29}{each.median('first') * 1e3:8.0f} ms{1 / each.median('step'):10.1f}"
            f"{each.median('whole') * 1e3:9.0f} ms{(high - low) / each.median('whole'):8.0%}"
            f"{speedup:>10}{kl:>11}{top:>10}"
        )
    print("The spread is the interquartile range of the whole call.")
    for positions in {each.quality["positions"] for each in field.values() if each.quality}:
        print(f"Quality is over {positions} positions.")
    print()
    builds = {}
    for each in field.values():
        builds.setdefault((each.engine, each.build), []).append(each.job["precision"])
    for (engine, build), precisions in builds.items():
        print(f"{engine} ({', '.join(precisions)}): {build}")


def check_against_peers(ours, field, figures):
    limit = ours.quality["kl"] * EQUAL_RATIO + ROUNDING_KL
    peers = [each for each in field.values() if each.engine in PEERS and each.quality and each.quality["kl"] <= limit]
    if not peers:
        print("No peer in this run has equal or better quality.")
        return
    for label, figure in figures.items():
        best = min(peers, key=lambda peer: peer.median(figure))
        ratio = ours.speed(best, figure)
        check(f"{label}, against the fastest peer as good", f"{ratio:.2f}× {best.name}", ratio >= 0.9, "0.9×")


def check_targets(model, ours, field, bandwidth):
    tuning = json.loads((ours.path / "tuning.json").read_bytes())
    print(f"\n{ours.name}\n{tuning['text']}")
    if SOURCE in field:
        ratio, least = ours.speed(field[SOURCE], "whole"), model.least_speedup
        check("whole call", f"{ratio:.2f}× transformers", ratio >= least, f"{least}×")
    if ours.quality and ours.quality["kl"] == 0:
        print("Its logits are the source's to the last bit, so no plan answered and its quality is unknown.")
    elif ours.quality:
        figures = {"steps": "step", "prompt": "first"} if model.kind == "chat" else {"whole call": "whole"}
        check_against_peers(ours, field, figures)
        if ours.name == HOTLAP and Q8_0 in field and field[Q8_0].quality:
            kl, theirs = ours.quality["kl"], field[Q8_0].quality["kl"]
            check("KL", f"{kl:.3g}", kl <= theirs, f"{theirs:.3g}, that of {Q8_0}")
    if model.kind != "chat":
        return
    check("tuning time, when the plans were made", f"{tuning['seconds']:.0f} s", tuning["seconds"] < 300, "300 s")
    if step_bytes := (tuning["report"]["parts"] or [{}])[0].get("step_bytes"):
        rate = step_bytes / ours.median("step")
        value = f"{rate / 1e9:.1f} GB/s, {rate / bandwidth:.0%} of the read bandwidth"
        check("a step's weight traffic", value, rate >= 0.7 * bandwidth, "70%")
    else:
        print("The report has no step_bytes, so a step's weight traffic is unknown.")


def race(model, job, options):
    chosen = [Contestant(name, job, options.peers) for name in names(model, options)]
    if not Path(job["folder"], "reference.npz").exists():
        source = Contestant(SOURCE, job, None)
        with source.worker():
            source.ask("load", "")
            source.ask("write_reference")
    field, bandwidth = {}, 0
    with contextlib.ExitStack() as workers:
        for each in chosen:
            try:
                each.convert(again=options.retune and each.engine == "hotlap")
                workers.enter_context(each.worker())
                each.ask("load", str(each.path))
                each.assess()
                each.ask("time", 0, [4])  # some engines prepare their kernels in the first steps
                each.wait_until_quiet()
                field[each.name] = each
            except EngineError as error:
                print(f"{each.name} is left out: {error}", flush=True)
        memory = Bandwidth(options.threads) if model.kind == "chat" else None
        for number in range(options.rounds or (3 if len(field) > 8 else 7)):
            for each in random.Random(number).sample(list(field.values()), len(field)):
                each.take_turn(number)
            if memory:
                bandwidth = max(bandwidth, memory.best())
    if not field:
        sys.exit("No engine could run.")
    print_table(field)
    if memory:
        print(f"Read bandwidth of memory on {options.threads} threads, at best: {bandwidth / 1e9:.1f} GB/s")
    for each in field.values():
        if each.engine == "hotlap":
            check_targets(model, each, field, bandwidth)


def level_memory(job, options):
    ours = Contestant(HOTLAP, job, None)
    ours.convert(again=options.retune)
    with ours.worker():
        ours.ask("load", str(ours.path))
        sizes = np.array(ours.ask("resident_bytes", options.generations)) / 1e6
    peaks = [part.max() for part in np.array_split(sizes, 10)]
    print("Peak resident MB in each tenth of the run:", *(f"{peak:.0f}" for peak in peaks))
    # Buffers may grow at first, until they have met the longest prompts.
    growth = max(peaks[2:]) - max(peaks[:2])
    check(f"growth over {len(sizes)} generations, after the first fifth", f"{growth:.1f} MB", growth < 10, "10 MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("command", choices=["race", "memory"])
    add("--model", choices=MODELS, default="smollm2")
    add("--peers", default=sys.executable, metavar="PYTHON", help="the interpreter that has the peers")
    add("--engines", nargs="+", metavar="NAME", help="as in: transformers hotlap llama.cpp:Q8_0 (default: all)")
    add("--tolerances", nargs="+", type=float, default=[], help="more rows for hotlap, as in: 0.05 0.1")
    add("--cache", type=Path, default=cache_root().with_name("hotlap-benchmarks") / "generation", help="for models")
    add("--retune", action="store_true", help="make hotlap's plans again")
    add("--beams", type=int, help="for flan-t5 (default 1) and whisper (default 5)")
    add("--threads", type=int, default=2)
    add("--rounds", type=int, help="default: 7, or 3 with more than 8 rows")
    add("--generations", type=int, default=1000, help="for memory")
    options = parser.parse_args()
    model = MODELS[options.model]
    if options.beams and model.kind == "chat":
        parser.error("--beams is for flan-t5 and whisper")
    if (options.rounds is not None and options.rounds < 2) or options.generations < 10:
        parser.error("it takes at least 2 rounds, or 10 generations")
    if hasattr(os, "sched_setaffinity"):  # the workers inherit it, and hotlap sizes its pool by it
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])
    job = model._asdict() | {"beams": options.beams or model.beams, "threads": options.threads}
    job["folder"] = str(prepare_inputs(options.model, options.cache))
    given = f"{SPOKEN_WORDS} spoken words" if model.kind == "speech" else f"{PROMPT_TOKENS} tokens"
    print(cpu_info())
    print(f"{model.repository}: {given} in, {model.new_tokens} tokens out, beams: {job['beams']}", flush=True)
    try:
        race(model, job, options) if options.command == "race" else level_memory(job, options)
    except EngineError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
