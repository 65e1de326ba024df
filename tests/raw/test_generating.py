"""`bench` on tiny models that generate."""

import csv
import json
import types

import numpy as np
import pytest
import toy
from manual.pages import quoted, reference_rows
from raw import repositories as made
from typer.testing import CliRunner

import hotlap
from hotlap.cli.app import app

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

BRIEF = {"inferences": 2, "warmup_runs": 0, "new_tokens": 3}
FLAGS = ["--inferences", 2, "--warmup-runs", 0, "--new-tokens", 3]
TEXTS = ["the film", "a plot was very dull"]
VOCABULARY = {word: at for at, word in enumerate([*made.SPECIAL, *made.WORDS])}
TOKENS = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}


def saved(model, folder, processor=None):
    model.save_pretrained(folder)
    (processor or transformers.BertTokenizer(vocab=VOCABULARY)).save_pretrained(folder)
    return folder


def decoder():
    config = transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=200, **TOKENS)
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def writer(shelf):
    return saved(decoder(), shelf / "writer")


@pytest.fixture(scope="module")
def translator(shelf):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, **TOKENS, decoder_start_token_id=0)
    return saved(transformers.T5ForConditionalGeneration(config), shelf / "translator")


@pytest.fixture(scope="module")
def scribe(shelf):
    half = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in half.items()}
    tokens = TOKENS | {"decoder_start_token_id": 2, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(d_model=16, max_source_positions=50, **sizes, **tokens)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    return saved(transformers.WhisperForConditionalGeneration(config), shelf / "scribe", extractor)


def watched(model):
    """The arguments of each call to this object's own `generate`, which is replaced as an acceleration might."""
    calls, own = [], model.generate
    model.generate = lambda **arguments: calls.append(arguments) or own(**arguments)
    return calls


def test_the_figures_on_a_clock_that_the_model_drives(monkeypatch):
    model, now = decoder(), [0.0]
    monkeypatch.setattr("hotlap.measure.tokens.time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    calls = watched(model)

    def spend(_, arguments):
        now[0] += arguments[0].shape[1] * (0.01 if len(calls) > 3 else 1)  # the three that warm up are slow

    model.transformer.wte.register_forward_pre_hook(spend)
    model.generation_config.update(eos_token_id=list(range(1, len(VOCABULARY))), do_sample=True, num_beams=2)
    state = torch.get_rng_state()
    result = hotlap.bench(model, batch=2, prompt_tokens=30, new_tokens=5)
    assert (result.prompt_tokens, result.new_tokens, result.inferences) == (30, 5, 10)
    assert [result.first_token_ms[name] for name in ("min", "p50", "max")] == pytest.approx([300] * 3)
    assert [result.tokens_per_s, *result.tokens_per_s_range] == pytest.approx([200] * 3)
    assert torch.equal(state, torch.get_rng_state()) and model.generation_config.do_sample


def test_a_folder_with_no_samples_in_every_form(writer, tmp_path):
    page, sheet = tmp_path / "page.html", tmp_path / "sheet.csv"
    document = made.command("bench", writer, "--inferences", 1, "--warmup-runs", 0, "--html", page, "--csv", sheet)
    assert (document["prompt_tokens"], document["new_tokens"], document["generated_inputs"]) == (128, 64, True)
    assert 0 < document["first_token_ms"]["mean"] < document["latency_ms"]["mean"] and document["load_ms"] > 0
    assert set(document) - {key for names, _ in reference_rows("bench") for key in quoted(names)} == {
        *("schema_version", "device")
    }
    (row,) = csv.DictReader(sheet.read_text().splitlines())
    assert float(row["tokens_per_s"]) == pytest.approx(document["tokens_per_s"], rel=1e-5)
    assert float(row["first_token_max_ms"]) == pytest.approx(document["first_token_ms"]["max"], rel=1e-5)
    screen = CliRunner().invoke(app, ["bench", str(writer), *map(str, FLAGS)]).stdout
    for shown in (page.read_text(), screen):
        assert all(words in shown for words in ("First token", "Later tokens", "Whole call", "tokens/s"))


@pytest.mark.parametrize("name", ["writer", "translator"])
def test_texts_and_a_sweep_of_batches(name, request, tmp_path):
    (tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    flags = ["--samples", tmp_path / "texts.txt", "--batch", "1,2", *FLAGS, "--html", tmp_path / "page.html"]
    results = made.command("bench", request.getfixturevalue(name), *flags)["results"]
    assert [(each["batch"], each["prompt_tokens"], each["new_tokens"]) for each in results] == [(1, 6, 3), (2, 6, 3)]
    assert "Most tokens: batch" in (tmp_path / "page.html").read_text()


def test_sound(scribe, tmp_path):
    pytest.importorskip("soundfile").write(tmp_path / "clip.wav", made.tone(1.5, 8000), 8000)
    for samples in (None, tmp_path, [{"array": made.tone(0.5, 16000), "sampling_rate": 16000}]):
        result = hotlap.bench(scribe, samples, **BRIEF)
        assert (result.prompt_tokens, result.new_tokens, result.shapes["input_features"]) == (None, 3, [1, 80, 100])
        assert any("cut to the 1 s" in note for note in result.notes) == (samples == tmp_path)
    with pytest.raises(hotlap.InputError, match="leave out --prompt-tokens"):
        hotlap.bench(scribe, prompt_tokens=4)


def test_a_pipeline_races_a_bare_model_and_each_is_called_as_it_is(writer):
    pipeline = transformers.pipeline("text-generation", str(writer))
    model = transformers.AutoModelForCausalLM.from_pretrained(writer)
    seen = watched(pipeline.model), watched(model)
    first, second = hotlap.bench([pipeline, model], TEXTS, batch=2, **BRIEF).results
    assert first["model"] != second["model"] and second["speedup"] > 0 and first["load_ms"] is None
    expected = pipeline.tokenizer(TEXTS, padding=True, padding_side="left")
    for name in ("input_ids", "attention_mask"):
        assert seen[0][0][name].tolist() == seen[1][0][name].tolist() == expected[name]


def test_tensors_time_forward_unless_new_tokens_are_asked_for():
    model, call = decoder(), {"input_ids": torch.ones(1, 4, dtype=torch.long)}
    calls = watched(model)
    result = hotlap.bench(model, call, inferences=2)
    assert result.recipe == "torch eager" and result.warmup_runs == 10 and not calls
    one = hotlap.bench(model, call, **BRIEF | {"new_tokens": 1})
    assert (one.prompt_tokens, one.tokens_per_s) == (4, None) and "to the first token;" in repr(one)
    with pytest.raises(hotlap.InputError, match="has no tokenizer"):
        hotlap.bench(model, TEXTS)


def test_an_embedder_made_of_a_decoder_does_not_generate(tmp_path):
    folder = saved(decoder(), tmp_path / "embedder")
    (folder / "modules.json").write_text(json.dumps([{"type": "Transformer"}, {"type": "Pooling"}]))
    with pytest.raises(hotlap.InputError, match="--new-tokens is for a model that generates"):
        hotlap.bench(folder, new_tokens=3)


def test_plans_are_applied_to_the_model_that_is_timed(tmp_path, monkeypatch):
    folder, calls = saved(decoder().bfloat16(), tmp_path / "half"), []
    assert hotlap.bench(folder, **BRIEF).recipe == "generate in bfloat16"
    assert "holds no plans" in made.command("bench", folder, "--plans", tmp_path, status=2)["failure"]

    def accelerate(model, *, plans, **_):
        if model.dtype is not torch.float32:
            raise hotlap.InputError("other weights")
        calls.extend([plans, watched(model)])

    monkeypatch.setattr("hotlap.api.accelerate.accelerate", accelerate)
    assert made.command("bench", folder, "--plans", tmp_path, *FLAGS)["recipe"] == "generate in float32, with plans"
    assert calls[0] == tmp_path and len(calls[1]) >= 2


def test_a_baseline_must_have_made_as_many_tokens(writer, tmp_path):
    earlier = hotlap.bench(writer, **BRIEF).to_json()
    earlier["undisturbed"] = {"best_ms": 1e9}
    (file := tmp_path / "earlier.json").write_text(json.dumps(earlier))
    assert hotlap.bench(writer, baseline=file, **BRIEF).baseline["before_ms"] == 1e9
    with pytest.raises(hotlap.InputError, match=r"with 3 new tokens, here .* with 4 new tokens"):
        hotlap.bench(writer, baseline=file, **BRIEF | {"new_tokens": 4})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"shapes": {"input_ids": (1, 8)}}, "Leave out --shape:"),
        ({"threads": 2}, "Leave out --threads"),
        ({"rate": 5}, "Leave out --rate"),
        ({"max_latency": 5}, "Leave out --max-latency"),
        ({"lowest_int_value": 0}, "Leave out --lowest-int-value"),
        ({"provider": "cpu"}, "Leave out --provider"),
        ({"new_tokens": 0}, "--new-tokens must be a whole number"),
        ({"prompt_tokens": 150}, "has 200 positions"),
        ({"samples": ["the " * 150]}, "shorten the samples"),
        ({"samples": TEXTS, "prompt_tokens": 8}, "not for --samples"),
        ({"samples": TEXTS, "batch": 3}, "only 2 samples"),
        ({"samples": [("a", "the")]}, "a prompt is one text"),
        ({"samples": np.ones(3)}, "texts or sound"),
        ({"samples": "calls.npz"}, "not the arrays"),
    ],
)
def test_what_makes_no_sense_is_refused(writer, keywords, message):
    with pytest.raises(hotlap.InputError, match=message):
        hotlap.bench(writer, **keywords)


def test_other_models_and_commands(writer, tmp_path):
    other = toy.relu(tmp_path / "m.onnx")
    for call, message in [
        (lambda: hotlap.bench(other, plans=tmp_path), "--plans is for a model that generates"),
        (lambda: hotlap.bench([writer, other]), "race only others"),
        (lambda: hotlap.bench(decoder(), plans=tmp_path), "given by name"),
        (lambda: hotlap.tune(writer), r"hotlap\.accelerate: see docs/generation\.md"),
    ]:
        with pytest.raises(hotlap.InputError, match=message):
            call()
