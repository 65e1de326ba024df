"""Things that go wrong in a worker. The module is also a backend, added by entry point like any outside one."""

import os
import time

from hotlap.backends import onnxruntime
from hotlap.backends.interface import Runner
from hotlap.backends.recipe import Recipe


class Faults:
    def abort(self):
        os.abort()

    def hang(self):
        time.sleep(3600)

    def swell(self):
        hoard = b"x" * (400 << 20)
        time.sleep(len(hoard))

    def chatter(self):
        os.write(1, b"noise from a runtime\n")
        return 42

    def pid(self):
        return os.getpid()


def propose(scene):
    faults = os.environ["TEST_FAULTS"].split()
    return [
        Recipe(fault, "misbehaving", options={"fault": fault}, lossy=fault == "borderline", promise=9)
        for fault in faults
    ]


def vary(recipe, scene):
    return []


def build(target, recipe):
    """The wrong ones answer from memory, and so win any race that their wrong answers let them into."""
    fault = recipe.options["fault"]
    if hasattr(Faults, fault):
        getattr(Faults(), fault)()
    right, answers = onnxruntime.build(target, onnxruntime.BASELINE).run, {}

    def run(names, feed, options):
        x = feed["x"]
        if x.tobytes() not in answers:
            wrong = len(x) > 1 if fault == "one_size" else x[0, 0] == float(os.environ["TEST_POISON"])
            offset = float(os.environ.get("TEST_OFFSET", 1)) if wrong else 0
            answers[x.tobytes()] = [output + offset for output in right(names, feed, options)]
        return answers[x.tobytes()]

    return Runner(run)
