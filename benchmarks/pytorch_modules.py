"""Modules through `hotlap.tune`, against eager mode and `torch.compile`, with tensors in and out.

    python benchmarks/pytorch_modules.py                 # the CPU: an MLP and an LSTM
    python benchmarks/pytorch_modules.py --device cuda   # a GPU: ResNet-50, BERT-base and the LSTM

Every figure is a ratio from one run: the median over interleaved rounds of whole, synchronised calls, on inputs that
the search never saw. Weights are random, which changes no timing. Exits with 1 if a target is missed.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import hotlap
from hotlap.hardware.cpu import cpu_info
from hotlap.measure.ratio import paired_ratio
from hotlap.measure.timing import take_turn, wait_until_quiet
from hotlap.model.pytorch.trees import map_tensors, tensors_in

TOLERANCE = 0.01
ROUNDS = 15
LOAD_SCRIPT = """
import sys, time, torch
start = time.perf_counter()
args = torch.load(sys.argv[2])
module = torch.load(sys.argv[3], weights_only=False) if sys.argv[3:] else None
import hotlap
hotlap.load(sys.argv[1], module=module)(*args)
if args[0].is_cuda:
    torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def mlp(batch):
    layers = nn.Sequential(nn.Linear(100, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 3))
    return layers, lambda: (torch.randn(batch, 100),)


def lstm(batch):
    return nn.LSTM(32, 128, num_layers=2, batch_first=True), lambda: (torch.randn(batch, 60, 32),)


def resnet50(batch):
    import transformers

    def images(count):
        return torch.randn(count, 3, 224, 224) * (0.25 + torch.rand(count, 1, 1, 1)) + torch.randn(count, 3, 1, 1)

    # Left as initialised, the network is chaotic, and fp16 fails the accuracy check. So the residual branches start
    # small, the statistics come from a batch, and the images differ in colour and contrast.
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    with torch.no_grad():
        for name, layer in model.named_modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = None
                layer.weight.fill_(0.2 if name.endswith("layer.2.normalization") else 1)
        model.train()(images(16))
    return model, lambda: (images(batch),)


def bert(batch):
    import transformers

    model = transformers.BertModel(transformers.BertConfig())
    return model, lambda: (torch.randint(30000, (batch, 128)), torch.ones(batch, 128, dtype=torch.int64))


# The model, its batch size, what it is held against, and the least ratio.
CPU_CASES = [(mlp, 1, "eager", 2.0), (lstm, 1, "eager", 2.0)]
GPU_CASES = [(make, batch, "compile", 1.0) for make in (resnet50, bert) for batch in (1, 32)]
GPU_CASES += [(lstm, 1, "eager", 1.2)]


def compiled_rivals(module, example, modes):
    """fp16, and channels last for images. They are given fp16 inputs, so they pay for no conversion."""
    half = copy.deepcopy(module).half()

    def convert(tensor):
        tensor = tensor.half() if tensor.is_floating_point() else tensor
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    if example[0].ndim == 4:
        half = half.to(memory_format=torch.channels_last)
    torch.compiler.reset()
    return {f"compile {mode}": (torch.compile(half, mode=mode), map_tensors(convert, example)) for mode in modes}


def race(contestants, on_gpu):
    def synchronized(function, *args):
        function(*args)
        torch.cuda.synchronize()

    calls = {name: (synchronized, (f, *args)) if on_gpu else (f, args) for name, (f, args) in contestants.items()}
    for function, args in calls.values():
        for _ in range(5):
            function(*args)
    seconds = {name: [] for name in calls}
    for number in range(ROUNDS):
        for name in list(calls)[:: 1 if number % 2 else -1]:
            wait_until_quiet()
            seconds[name].append(take_turn([calls[name]], 0.1))
    return seconds


def error_of(fast, module, examples):
    pairs = [(tensors_in(fast(*args)), tensors_in(module(*args))) for args in examples]
    outputs, reference = (
        [torch.cat([t.flatten() for t in each]) for each in zip(*side, strict=True)]
        for side in zip(*pairs, strict=True)
    )
    return max(float((out - ref).norm() / ref.norm()) for out, ref in zip(outputs, reference, strict=True))


def load_seconds(fast, module, example, folder):
    """From after `import torch` to the first answer, in a new process. The module is given only if it is needed."""
    files = [fast.save(folder / "model.lap"), folder / "example.pt"]
    torch.save(example, files[1])
    winner = fast.report["winner"]["recipe"]
    if winner.startswith("torch") and "aot" not in winner:
        files.append(folder / "module.pt")
        torch.save(module, files[2])
    done = subprocess.run([sys.executable, "-c", LOAD_SCRIPT, *files], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


def measure(make, batch, rival, arguments):
    torch.manual_seed(0)
    module, draw = make(batch)
    module = module.eval().to(arguments.device)
    examples = [tuple(tensor.to(arguments.device) for tensor in draw()) for _ in range(32 if batch > 1 else 104)]
    fresh, samples = examples[:8], examples[8:]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        cold = {name: f"{scratch}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")}
        start = time.monotonic()
        with mock.patch.dict(os.environ, cold):
            fast = hotlap.tune(
                module, samples, tolerance=TOLERANCE, device=arguments.device, cache_dir=arguments.cache or scratch
            )
        tuning = time.monotonic() - start
        contestants = {"hotlap": (fast, fresh[0]), "eager": (module, fresh[0])}
        if rival == "compile":
            contestants |= compiled_rivals(module, fresh[0], arguments.modes)
        seconds = race(contestants, arguments.device != "cpu")
        best = min(
            (name for name in seconds if name.startswith(rival)), key=lambda name: statistics.median(seconds[name])
        )
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            error = error_of(fast, module, fresh)
        loading = load_seconds(fast, module, fresh[0], Path(scratch))
    ratio = paired_ratio(seconds[best], seconds["hotlap"])
    tuned = "from the cache" if fast.report["cached"] else f"in {tuning:.0f} s"
    print(
        f"{make.__name__} batch {batch}: {ratio.value:.2f}× {best} [{ratio.low:.2f}, {ratio.high:.2f}], "
        f"{statistics.median(seconds['hotlap']) * 1e6:.0f} µs against {statistics.median(seconds[best]) * 1e6:.0f} µs, "
        f"error {error:.2g}; tuned {tuned}, loaded in {loading:.1f} s; {fast.report['winner']['recipe']}",
        flush=True,
    )
    print("    " + ", ".join(f"{name} {statistics.median(each) * 1e6:.0f} µs" for name, each in seconds.items()))
    return ratio.value, error, tuning, loading


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--only", choices=["mlp", "lstm", "resnet50", "bert"])
    parser.add_argument("--batch", type=int, choices=[1, 32])
    parser.add_argument("--modes", nargs="+", default=["default", "reduce-overhead", "max-autotune"])
    parser.add_argument("--cache", help="Reuse this cache. By default each model is tuned from nothing.")
    arguments = parser.parse_args()
    on_gpu, cpu = arguments.device == "cuda", cpu_info()
    if on_gpu and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU here.")
    print(f"{torch.cuda.get_device_name() if on_gpu else cpu.name}, {cpu.cores} cores, torch {torch.__version__}")

    missed, against_compile = [], []
    for make, batch, rival, least in GPU_CASES if on_gpu else CPU_CASES:
        if arguments.only not in (None, make.__name__) or arguments.batch not in (None, batch):
            continue
        ratio, error, tuning, loading = measure(make, batch, rival, arguments)
        against_compile += [ratio] * (rival == "compile")
        targets = {
            f"{least}× {rival}": ratio >= least,
            f"an error within {TOLERANCE}": error <= TOLERANCE,
            "tuning under 3 minutes": tuning < 180,
            "loading under 5 s": loading < 5,
        }
        missed += [f"{make.__name__} batch {batch}: {target}" for target, met in targets.items() if not met]
    if against_compile:
        mean = statistics.geometric_mean(against_compile)
        print(f"Geometric mean against the best torch.compile mode: {mean:.2f}×")
        missed += ["a geometric mean of 1.2×"] * (mean < 1.2)
    for target in missed:
        print(f"Missed: {target}")
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
