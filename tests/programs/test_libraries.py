"""Real libraries around tiny models. Each is slowed by a sleep, so that no test hangs on a timing."""

import time

import numpy as np
import pytest
from raw import repositories as made

import hotlap

pytestmark = pytest.mark.slow
QUICK = {"without": ("openvino", "pytorch", "providers"), "budget": 240}
SHOWN, FRESH = made.sentences(32), made.sentences(20, seed=1)


def slowed(layer):
    forward = layer.forward

    def slowly(x):
        time.sleep(0.02)
        return forward(x)

    layer.forward = slowly


def tuned_calls(result):
    (part,) = result._parts
    return sum(part.model.calls.values()) - part.model.calls["torch eager"]


def test_a_sentence_transformer_shown_one_batch_takes_single_texts(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer(str(made.text_model(tmp_path / "encoder", "BertModel")), device="cpu")
    expected = model.encode(FRESH)
    slowed(model[0].auto_model.pooler.dense)
    result = hotlap.accelerate(model, lambda: model.encode(SHOWN), **QUICK)
    before = tuned_calls(result)
    for got in (model.encode(FRESH), np.array([model.encode(text) for text in FRESH])):
        assert np.linalg.norm(got - expected) < 0.01 * np.linalg.norm(expected)
    assert tuned_calls(result) == before + 1 + len(FRESH)


def test_a_pipeline_shown_single_texts_takes_padded_batches(tmp_path):
    pipeline = pytest.importorskip("transformers").pipeline
    classify = pipeline("text-classification", str(made.text_model(tmp_path / "classifier")), device="cpu")
    expected = classify(FRESH)
    slowed(classify.model.classifier)
    result = hotlap.accelerate(classify, lambda: classify(SHOWN), **QUICK)
    before = tuned_calls(result)
    assert classify(FRESH, batch_size=10) == [row | {"score": pytest.approx(row["score"], 0.01)} for row in expected]
    assert tuned_calls(result) == before + 2
