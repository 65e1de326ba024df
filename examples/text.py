"""Speed up a sentence encoder.

pip install ".[torch]" sentence-transformers
python examples/text.py [FILE]  # one text a line; by default, passages from Python's manual
"""

import sys
from pathlib import Path

from sentence_transformers import SentenceTransformer

import hotlap
from hotlap.demo.text import sentences

texts = Path(sys.argv[1]).read_text(encoding="utf-8-sig").splitlines() if sys.argv[1:] else sentences(128)
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")

result = hotlap.accelerate(model, lambda: model.encode(texts[:200]))
print(result)

# The model is used as before, on any text.
question, *answers = model.encode(["How do I leave a loop?", "Use the break statement.", "Strings are immutable."])
print("Similarities:", model.similarity(question, answers))

# In production, hotlap.accelerate(model, plans="text-plans") searches nothing.
result.save("text-plans")
