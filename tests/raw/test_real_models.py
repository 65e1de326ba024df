"""Real repositories, against the libraries that their users run them with."""

import numpy as np
import pytest
from raw import repositories as made

import hotlap
from hotlap.model.hub import download

pytestmark = pytest.mark.slow
TEXTS = ["A warm, funny portrait of a family.", "Dull. 東京 is NOT in it, café or no café!", "long " * 700, "ok"]


def need(name):
    try:
        download(f"hf://{name}/config.json")
    except hotlap.HotlapError as error:
        pytest.skip(str(error))
    return name


def answers(name, samples):
    model = hotlap.load(f"hf://{need(name)}", device="cpu")
    return model.run(None, model.preprocess(samples))[0]


def test_a_sentence_encoder():
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    assert answers(name, TEXTS) == pytest.approx(SentenceTransformer(name).encode(TEXTS), abs=1e-5)


def test_a_repositorys_own_onnx_file():
    import transformers

    name = "Xenova/all-MiniLM-L6-v2"
    feed = hotlap.load(f"hf://{need(name)}", device="cpu").preprocess(TEXTS)
    expected = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, truncation=True)
    assert {key: value.tolist() for key, value in feed.items()} == dict(expected)


@pytest.mark.parametrize(
    ("name", "texts"),
    [
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", TEXTS),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", [("What is it about?", text) for text in TEXTS]),
    ],
)
def test_a_classifier_and_a_reranker(name, texts):
    assert answers(name, texts) == pytest.approx(made.logits_by_transformers(name, texts), abs=1e-4)


def test_pictures():
    import torch
    import transformers

    name, pictures = "microsoft/resnet-50", [made.picture(0, (640, 427)), made.picture(1, (100, 301))]
    found = answers(name, pictures)
    inputs = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")(pictures, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**inputs).logits.numpy()
    assert found == pytest.approx(expected, abs=1e-3)


def test_timm():
    timm, torch = pytest.importorskip("timm", exc_type=ImportError), pytest.importorskip("torch")
    name, pictures = "timm/resnet18.a1_in1k", [made.picture(0, (640, 427)), made.picture(1, (100, 301))]
    found = answers(name, pictures)
    module = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    with torch.no_grad():
        assert found == pytest.approx(module(torch.stack([*map(transform, pictures)])).numpy(), abs=1e-3)


def test_sound():
    import torch
    import transformers

    name, wave = "facebook/wav2vec2-base-960h", made.tone(2.3, 16000)
    found = answers(name, {"array": wave, "sampling_rate": 16000})
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(wave, sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        expected = transformers.AutoModelForCTC.from_pretrained(name)(**inputs).logits.numpy()
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)


def test_a_generating_model_is_refused_before_its_weights_are_fetched():
    with pytest.raises(hotlap.InputError, match="GPT2LMHeadModel, which generates"):
        hotlap.load(f"hf://{need('distilbert/distilgpt2')}")
