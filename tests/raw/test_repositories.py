"""Making a folder into an ONNX source: what is used, what is refused, and the embedding."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest
from raw import repositories as made

import hotlap
from hotlap.backends.request import DeviceRequest
from hotlap.model.hub import is_repository
from hotlap.model.pytorch import name_of
from hotlap.sources.kinds import open_source

TEXTS = [*made.sentences(5), "GOOD " * 30]
OWN_CODE = """
import pathlib
from transformers import BertForSequenceClassification
pathlib.Path({mark!r}).touch()

class Own(BertForSequenceClassification):
    pass
"""


@pytest.fixture
def folder(classifier, tmp_path):
    return shutil.copytree(classifier, tmp_path / "copy")


@pytest.fixture(scope="module")
def encoder(shelf):
    return made.text_model(shelf / "encoder", "BertForMaskedLM")


def exported(folder):
    return open_source(folder).fetched(DeviceRequest()).path


def answer(folder, **keywords):
    model = hotlap.load(folder, **keywords)
    return model.run(None, model.preprocess(TEXTS))[0]


def test_names(classifier, tmp_path):
    assert all(map(is_repository, ["hf://a/b", "hf://a/b.pt@v1/", "hf://a/b@refs/pr/3", classifier]))
    assert not any(map(is_repository, ["hf://a", "hf://a/b/model.onnx", "hf://a/b@v1/model.onnx", tmp_path]))
    assert [name_of("hf://timm/resnet18.a1_in1k@main"), name_of(str(classifier))] == ["resnet18.a1_in1k", "reviews.v1"]


def test_an_export_is_made_once_and_again_if_it_is_damaged(classifier, folder, monkeypatch):
    path, expected = exported(classifier), answer(classifier)
    with monkeypatch.context() as patch:
        patch.setattr("hotlap.sources.hub.conversion._write", None)
        assert exported(folder) == path
    path.write_bytes(b"")
    assert np.array_equal(answer(classifier), expected)


def test_its_own_onnx_file_needs_neither_torch_nor_transformers(classifier, folder, tmp_path):
    (folder / "onnx").mkdir()
    model = onnx.load(exported(classifier))
    onnx.save(model, folder / "onnx/model.onnx", save_as_external_data=True, location="model.onnx_data")
    (folder / "model.safetensors").unlink()
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); import hotlap; m = hotlap.load(sys.argv[1]); "
        "print(m(**m.preprocess(sys.argv[2:])).tolist())"
    )
    printed = subprocess.run([sys.executable, "-c", script, folder, *TEXTS], check=True, capture_output=True).stdout
    assert np.array(json.loads(printed)) == pytest.approx(made.logits_by_transformers(classifier, TEXTS), abs=1e-4)


def test_a_quantised_file_is_not_taken_for_the_model(classifier, folder):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(exported(classifier), folder / "model.onnx")
    assert answer(folder) == pytest.approx(made.logits_by_transformers(classifier, TEXTS), abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"architectures": ["BertLMHeadModel"]}, "generates its answer"),
        ({"architectures": ["T5Model"], "is_encoder_decoder": True}, "generates its answer"),
        ({"architectures": ["pipeline"]}, "is a pipeline, which transformers .* does not have"),
        ({"architectures": ["BertForQuestionAnswering"]}, "leave 'qa_outputs.bias', 'qa_outputs.weight' random"),
        ({"num_hidden_layers": 2}, "do not fill a BertForSequenceClassification"),
        ({"id2label": dict(enumerate("abc"))}, "leave 'classifier.bias', 'classifier.weight' random"),
        ({"text_config": {}, "vision_config": {}}, "two kinds of input"),
        ({"transformers_weights": "other.bin"}, "does not follow"),
    ],
)
def test_what_cannot_be_served_is_refused(folder, changes, cause):
    made.edit(folder / "config.json", **changes)
    with pytest.raises(hotlap.InputError, match=cause):
        hotlap.load(folder)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        ("model.safetensors", b"cut off", "cannot be loaded"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", b"{", "config.json is damaged"),
        ("tokenizer.json", None, "lacks its tokenizer's vocabulary"),
        ("modules.json", b"[1, 2]", "not as transformers writes them"),
    ],
)
def test_a_damaged_folder_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content) if content else (folder / name).unlink()
    with pytest.raises(hotlap.InputError, match=cause):
        hotlap.load(folder)


def test_a_pickle_is_opened_only_if_asked(classifier, folder):
    import safetensors.torch
    import torch

    torch.save(safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(hotlap.InputError, match="--allow-pickle"):
        hotlap.load(folder)
    state = torch.get_rng_state()
    assert np.array_equal(answer(folder, allow_pickle=True), answer(classifier))
    assert torch.equal(state, torch.get_rng_state())


def test_its_own_code_runs_only_if_asked(classifier, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    mark = tmp_path / "ran"
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    made.edit(folder / "config.json", architectures=["Own"], auto_map={"AutoModelForSequenceClassification": "own.Own"})
    with pytest.raises(hotlap.InputError, match="--allow-code"):
        hotlap.load(folder)
    assert not mark.exists()
    assert np.array_equal(answer(folder, allow_code=True), answer(classifier)) and mark.exists()


def save_embedder(encoder, folder, modes, *steps, **keywords):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    parts = [modules.Transformer(str(encoder), max_seq_length=20), modules.Pooling(16, modes)]
    parts += [getattr(modules, kind)(*arguments) for kind, *arguments in steps]
    SentenceTransformer(modules=parts, device="cpu", **keywords).save(str(folder), create_model_card=False)
    return folder


def test_the_embedding_is_that_of_sentence_transformers(encoder, tmp_path):
    import torch
    from sentence_transformers import SentenceTransformer

    first = save_embedder(encoder, tmp_path / "first", "mean", ("Normalize",))
    assert answer(first) == pytest.approx(SentenceTransformer(str(first)).encode(TEXTS), abs=1e-5)

    modes = ("cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
    steps = [("Dense", 80, 12), ("Dense", 12, 10, False, torch.nn.GELU()), ("Normalize",)]
    prompts = {"prompts": {"query": "the plot "}, "default_prompt_name": "query"}
    other = save_embedder(encoder, tmp_path / "other", modes, *steps, **prompts, truncate_dim=6)
    # The first export, less its embedding, stands for a repository's own ONNX file.
    inputs = ["input_ids", "attention_mask", "token_type_ids"]
    onnx.utils.extract_model(exported(first), other / "model.onnx", inputs, ["last_hidden_state"])
    for side in ("right", "left"):
        made.edit(other / "tokenizer_config.json", padding_side=side)
        assert answer(other) == pytest.approx(SentenceTransformer(str(other)).encode(TEXTS), abs=1e-5)

    (tmp_path / "t.txt").write_text("\n".join(TEXTS))
    arrays = made.run(first, tmp_path / "t.txt", tmp_path / "o.npz", "--batch", 2)
    assert arrays["sentence_embedding"].shape == (6, 16) and arrays["last_hidden_state/5"].shape == (1, 20, 16)


def test_an_embedding_that_cannot_be_rebuilt_is_refused(encoder, tmp_path):
    with pytest.raises(hotlap.InputError, match=r"the module \S*LayerNorm"):
        hotlap.load(save_embedder(encoder, tmp_path / "m", "mean", ("LayerNorm", 16)))


def test_a_folder_of_onnx_files_is_still_several_models(classifier, folder, tmp_path):
    from hotlap.cli.tune import _expand

    shutil.copyfile(exported(classifier), folder / "model.onnx")
    assert _expand(str(folder), tmp_path / "s.npz", tmp_path / "plans") == [str(folder / "model.onnx")]
    assert _expand(str(folder), tmp_path / "s.txt", None) == [str(folder)]


def test_weights_that_are_newer_than_the_onnx_file_answer(classifier, folder):
    shutil.copyfile(exported(classifier), folder / "model.onnx")
    made.text_model(folder, initializer_range=0.5)
    model, texts = hotlap.load(folder), made.sentences(3)
    assert model(**model.preprocess(texts)) == pytest.approx(made.logits_by_transformers(folder, texts), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "address"),
    [
        ("owner/repo", "hf://owner/repo"),
        ("https://huggingface.co/owner/repo/tree/main", "hf://owner/repo"),
        ("https://huggingface.co/owner/repo/blob/v2/onnx/model.onnx", "hf://owner/repo@v2/onnx/model.onnx"),
    ],
)
def test_a_name_without_its_scheme_is_corrected(name, address):
    assert made.command("inspect", name, status=2)["failure"].endswith(address)


def test_a_file_of_weights_points_to_its_folder(classifier):
    assert made.command("inspect", classifier / "model.safetensors", status=2)["failure"].endswith(str(classifier))
