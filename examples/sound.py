"""Speed up a speech recogniser. It takes several minutes.

pip install ".[torch]" transformers soundfile soxr
python examples/sound.py [FOLDER]  # of short WAV or FLAC clips; by default, sentences that espeak-ng reads aloud
"""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import soundfile
import soxr
from transformers import pipeline

import hotlap
from hotlap.demo.text import sentences


def read(file):
    sound, rate = soundfile.read(file, dtype="float32", always_2d=True)
    return soxr.resample(sound.mean(1), rate, 16000)


def spoken(text):
    words = " ".join(text.split()[:4]).encode()
    return io.BytesIO(subprocess.run(["espeak-ng", "--stdout"], input=words, capture_output=True, check=True).stdout)


if sys.argv[1:]:
    files = [file for file in sorted(Path(sys.argv[1]).iterdir()) if file.suffix.lower() in (".wav", ".flac")]
elif shutil.which("espeak-ng"):
    files = [spoken(text) for text in sentences(16)]
else:
    sys.exit("Name a folder of clips, or install espeak-ng.")
clips = [read(file) for file in files[:16]]

transcribe = pipeline("automatic-speech-recognition", "facebook/wav2vec2-base-960h")
print(hotlap.accelerate(transcribe, lambda: transcribe(clips)))
print(transcribe(clips[0]))
