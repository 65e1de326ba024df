"""The flags, files and log lines of executor_runner and enn_executor_runner. `stand_ins.Runtime` does the work."""

import argparse
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path


def log(text):
    print(f"I 00:00:00.000100 executorch:runner.cpp:1] {text}", file=sys.stderr, flush=True)


def abort(text):
    log(text)
    os.abort()


def parse(kind):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--num_executions", type=int, default=1)
    names = ("--model", "--input", "--output_path") if kind == "enn" else ("--model_path", "--inputs", "--output_file")
    for name, meaning in zip(names, ("model", "inputs", "output"), strict=True):
        parser.add_argument(name, dest=meaning)
    if kind == "enn":
        parser.add_argument("--warm_up", type=int, default=0)
        parser.add_argument("--dump_statistics", action="store_true")
    flags, unknown = parser.parse_known_args()
    if unknown:
        sys.exit(f"ERROR: unknown command line flag '{unknown[0].lstrip('-')}'")
    return flags


def main(address, kind, fault=None, logs="iterations", every_ms=None):
    """`logs` is "iterations" (release 1.3 on), "total" or None. `every_ms` replaces the measured times."""
    flags = parse(kind)
    content = Path(flags.model).read_bytes()
    if fault == "crash":
        abort("Execution of method forward failed with status 0x21")
    if fault == "hang":
        subprocess.run(["sleep", "600"])
    if (kind == "enn" or fault == "no xnnpack") and b"XnnpackBackend" in content:
        abort("Backend XnnpackBackend is not registered.")
    files = flags.inputs and flags.inputs.split(" " if kind == "enn" else ",")
    untimed = flags.warm_up + 1 if kind == "enn" else 0
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        inputs = files and [Path(file).read_bytes() for file in files]
        connection.sendall(pickle.dumps((content, inputs, untimed + flags.num_executions)))
        reply = pickle.load(connection.makefile("rb"))
    if isinstance(reply, str):
        abort(reply)
    outputs, times = reply
    if every_ms:
        times = [10 * every_ms] + [every_ms] * (len(times) - 1)
    report(kind, flags, logs, times, untimed)
    outputs = {"too few": outputs[:-1], "too many": [*outputs, b"0"]}.get(fault, outputs)
    for index, output in enumerate(outputs):
        if output is not None and flags.output:
            name = f"{flags.output}/output_{index}.bin" if kind == "enn" else f"{flags.output}-{index}.bin"
            Path(name).write_bytes({"short": output[:-1], "wrong": output[::-1]}.get(fault, output))


def report(kind, flags, logs, times, untimed):
    timed = times[untimed:]
    if kind == "enn":
        if logs:
            log(f"{len(timed)} inference took {sum(timed):f} ms, avg {sum(timed) / len(timed):f} ms")
        if flags.dump_statistics:
            first = times[untimed - 1]
            mean = (first + sum(timed)) / (len(timed) + 1)
            Path("statistics.txt").write_text(f"init: 1\nload: 2.5\n1st: {first}\navg: {mean}\n")
    elif logs:
        log("Model loaded in 2.500000 ms.")
        for number, time in enumerate(times if logs == "iterations" else (), 1):
            log(f"Iteration {number} of {len(times)}: {time:f} ms")
        log(f"Model executed successfully {len(times)} time(s) in {sum(times):f} ms.")
