"""`generate` of tiny models of each family, beside an untouched copy. A layer sleeps, so no timing matters."""

import copy
import gc
import pickle
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from manual.pages import quoted, reference_rows

import hotlap
from hotlap.errors import InputError
from hotlap.programs.site import Untunable

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

WORDS = {"vocab_size": 200, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = WORDS | {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "initializer_range": 0.1}
LLAMA |= {"num_attention_heads": 6, "num_key_value_heads": 2, "tie_word_embeddings": True}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 128}.items()
}
WHISPER |= {"d_model": 64, "max_source_positions": 100, "max_target_positions": 44, "init_std": 0.1}
FAMILIES = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "mistral": ("MistralForCausalLM", LLAMA | {"sliding_window": 9}),
    "phi3": ("Phi3ForCausalLM", LLAMA),  # it prepares each step itself, and asks whether the cache is empty
    "gpt2": (
        "GPT2LMHeadModel",
        WORDS | {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 44, "initializer_range": 0.1},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        WORDS | {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        WORDS | WHISPER | {"decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
}
EXACT = 1e-4  # so that near ties are too rare to meet, and tokens can be compared
DETAILS = {"return_dict_in_generate": True, "output_logits": True}


def build(family, **changes):
    name, settings = FAMILIES[family]
    kind = getattr(transformers, name)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = kind(kind.config_class(**settings | changes)).eval()
    model.generation_config.eos_token_id = None
    return model


def inputs(model, seed, batch=1, length=13):
    random = torch.Generator().manual_seed(seed)
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(batch, 80, 200, generator=random).to(model.dtype)}
    tokens, mask = torch.randint(3, 200, (batch, length), generator=random), torch.ones(batch, length, dtype=torch.long)
    for row in range(1, batch):
        mask[row, slice(-2 * row, None) if model.config.is_encoder_decoder else slice(2 * row)] = 0
    return {"input_ids": tokens * mask, "attention_mask": mask}


def accelerated(model, cache, count=4, tokens=6, settings=None, **options):
    def run():
        given = [inputs(model, seed) for seed in range(count)]
        return [model.generate(**each, max_new_tokens=tokens, **settings or {}) for each in given]

    def slowly(self, *args, **kwargs):
        time.sleep(0.002 * (self is model.get_output_embeddings()))
        return torch.nn.functional.linear(*args, self.weight, self.bias)

    no_layers = mock.patch("hotlap.programs.tuning.Tuner._has_worthwhile_layers", return_value=False)
    with mock.patch.object(torch.nn.Linear, "forward", slowly), no_layers:
        return hotlap.accelerate(model, run, cache_dir=cache, **options)


@dataclass
class Pair:
    model: object
    source: object
    result: object

    @property
    def steps(self):
        return copy.deepcopy(self.result.report["parts"][0]["steps"])

    def both(self, *args, is_fast=True, **kwargs):
        before, found = self.steps, []
        for model in (self.model, self.source):
            torch.manual_seed(1)
            found.append(model.generate(*args, **copy.deepcopy({"max_new_tokens": 12} | kwargs)))
        assert (self.steps["left"] == before["left"]) == is_fast
        assert self.steps["fast"] > before["fast"] or not is_fast
        return found

    def check(self, **kwargs):
        ours, theirs = self.both(**kwargs, **DETAILS)
        assert torch.equal(ours["sequences"], theirs["sequences"])
        assert_close(torch.stack(ours["logits"]), torch.stack(theirs["logits"]))
        return ours, theirs


def assert_close(ours, theirs, within=2e-3):
    assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    assert (ours - theirs).norm() <= within * theirs.norm()


def cache_of(result):
    return result.get("cache") or result["past_key_values"]


def given_cache(model, cache):
    from hotlap.generation.capture import cache_keyword

    return {cache_keyword(model): cache}


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def pairs(exports):
    made = {}

    def pair(family):
        if family not in made:
            with mock.patch("hotlap.generation.search._MOST_TRIALS", 2):  # the last has every layer in int16
                result = accelerated(model := build(family), exports, tolerance=EXACT)
            assert ["kl" in part for part in result.report["parts"]] == [True], result
            made[family] = Pair(model, build(family), result)
        return made[family]

    return pair


@pytest.fixture(params=["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in list(FAMILIES)[1:])])
def pair(request, pairs):
    return pairs(request.param)


@pytest.fixture
def llama(pairs):
    return pairs("llama")


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "temperature": 0.7},
        {"num_beams": 3},
        {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"use_cache": False},
        {"eos_token_id": list(range(100, 200, 3)), "min_new_tokens": 4},
        {"suppress_tokens": [*range(3, 150), 999], "begin_suppress_tokens": list(range(150, 190))},
        {"max_new_tokens": 30},
    ],
    ids=lambda settings: next(iter(settings), "greedy"),
)
def test_every_way_of_decoding_gives_the_same_tokens(pair, batch, settings):
    ours, theirs = pair.both(**inputs(pair.model, 50, batch), **settings)
    assert torch.equal(ours, theirs)


def test_logits_and_the_returned_cache_are_the_sources(pair):
    ours, theirs = map(cache_of, pair.check(**inputs(pair.model, 51)))
    assert type(ours) is type(theirs) and type(pickle.loads(pickle.dumps(ours))) is type(theirs)
    assert getattr(ours, "is_updated", None) == getattr(theirs, "is_updated", None)
    for one, other in zip(ours, theirs, strict=True):
        for x, y in zip(one, other, strict=True):
            assert x is y is None or assert_close(x.float(), y.float()) is None


@pytest.mark.parametrize("length", [1, 2, 8, 9, 64, 192, 193, 500])
def test_prompts_of_any_length(llama, length):
    llama.check(**inputs(llama.model, length, 1, length))


def test_a_chat_goes_on_from_its_cache(llama):
    first, _ = llama.check(**inputs(llama.model, 52))
    tokens, cache = torch.cat([first.sequences, torch.tensor([[7, 8, 9]])], 1), cache_of(first)
    ours, _ = llama.check(input_ids=tokens, attention_mask=torch.ones_like(tokens), **given_cache(llama.model, cache))
    assert torch.equal(cache_of(ours).layers[1].keys[:, :, :24], cache.layers[1].keys)


def test_streamers_and_stopping_rules_see_each_token(llama):
    class Stop(transformers.StoppingCriteria):
        def __call__(self, tokens, scores, **_):
            return torch.full((len(tokens),), tokens.shape[1] >= 18)

    seen = []
    for model in (llama.model, llama.source):
        streamer = mock.Mock()
        model.generate(**inputs(model, 53), max_new_tokens=30, streamer=streamer, stopping_criteria=[Stop()])
        seen.append([each.args[0].tolist() for each in streamer.put.call_args_list])
        streamer.end.assert_called_once()
    assert seen[0] == seen[1] and len(seen[0]) == 6


@pytest.mark.parametrize(
    "settings",
    [
        {"output_hidden_states": True},
        {"cache_implementation": "static"},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_early_exit": 1},
        {"is_causal": False},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_what_is_not_served_runs_as_before_and_is_counted(llama, settings):
    tokens = torch.tensor([[5, 6, 7, 5, 6, 7, 5, 6]])
    ours, theirs = llama.both(tokens, is_fast=False, return_dict_in_generate=True, **settings)
    assert torch.equal(ours.sequences, theirs.sequences) and ours.keys() == theirs.keys()
    llama.both(tokens, is_fast=False, max_new_tokens=30, **settings)
    llama.check(input_ids=tokens)


def test_the_models_own_hook_runs_once_and_is_not_captured(exports):
    def raise_one(module, args, outputs):
        outputs.logits[..., 7] += 1

    model, source = build("llama"), build("llama")
    hooks = [each.register_forward_hook(raise_one) for each in (model, source)]
    pair = Pair(model, source, accelerated(model, exports, tolerance=EXACT))
    pair.check(**inputs(model, 60))
    for hook in hooks:
        hook.remove()
    pair.check(**inputs(model, 60))


def test_a_window_that_only_the_cache_keeps_is_not_tuned(exports):
    result = accelerated(model := build("llama", sliding_window=64), exports)
    assert "generate" not in vars(model) and "drops keys" in result.report["reason"]


@pytest.mark.slow
def test_whisper_is_served_with_a_mask_of_the_whole_recording_and_after_eager_attention(pairs):
    whisper = pairs("whisper")
    whisper.model.config._attn_implementation = "eager"  # as its word timestamps leave it
    whisper.check(**inputs(whisper.model, 61), attention_mask=torch.ones(1, 333, dtype=torch.long))


def test_a_generation_that_is_left_half_way_goes_on_in_the_source(llama):
    from hotlap.native.decoder import Decoder
    from hotlap.native.views import Unsupported

    def step(decoder, state, tokens, real=Decoder.step):
        if state.own.length == 18:
            raise Unsupported("a NaN")
        return real(decoder, state, tokens)

    with mock.patch.object(Decoder, "step", step):
        for beams in (1, 2):
            llama.check(**inputs(llama.model, 62, 3), num_beams=beams, is_fast=False)
    assert llama.steps["left"]["a NaN"] == 2 * 6


def test_embeddings_in_place_of_a_prompt(llama):
    ours, theirs = llama.both(inputs_embeds=torch.randn(1, 5, 96) / 10, is_fast=False)
    assert torch.equal(ours, theirs)


@pytest.mark.slow
def test_past_the_context_it_does_what_the_source_does(pairs):
    gpt2 = pairs("gpt2")
    gpt2.check(**inputs(gpt2.model, 54, 1, 42), max_new_tokens=3)  # its padding would pass the last position
    for length in (40, 45):
        for model in (gpt2.source, gpt2.model):
            with pytest.raises(IndexError):
                model.generate(**inputs(model, 54, 1, length), max_new_tokens=9)
    gpt2.check(**inputs(gpt2.model, 55))


@pytest.mark.parametrize("token", [-1, 200])
def test_a_token_outside_the_vocabulary_raises_as_before(llama, token):
    with pytest.raises(IndexError):
        llama.model.generate(torch.tensor([[5, token]]), max_new_tokens=2)


def test_an_interrupted_generation_leaves_the_model_and_its_cache_usable(llama):
    def interrupt(tokens, scores):
        if tokens.shape[1] == 17:
            raise KeyboardInterrupt
        return scores

    cache, threads = transformers.DynamicCache(), torch.get_num_threads()
    with pytest.raises(KeyboardInterrupt):
        given = inputs(llama.model, 56) | given_cache(llama.model, cache)
        llama.model.generate(**given, max_new_tokens=9, logits_processor=[interrupt])
    assert type(cache) is transformers.DynamicCache and cache.layers[0].keys.shape[2] == 17
    assert torch.get_num_threads() == threads
    llama.check(**inputs(llama.model, 56))


def test_threads_generate_at_once(llama):
    def generate(model, seed):
        return model.generate(**inputs(model, seed, 1, 5 + seed), max_new_tokens=10).tolist()

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: generate(llama.model, seed), range(12)))
    assert found == [generate(llama.source, seed) for seed in range(12)]


def test_a_finished_generation_holds_no_memory(llama):
    from hotlap.native.key_values import KeyValues

    gc.collect()
    gc.disable()
    try:
        llama.both(**inputs(llama.model, 57), num_beams=2)
        assert not [each for each in gc.get_objects() if type(each) is KeyValues]
    finally:
        gc.enable()


def test_settings_of_generation_may_change_but_not_the_weights(exports):
    pair = Pair(model := build("llama"), build("llama"), accelerated(model, exports, tolerance=EXACT))
    for each in (model, pair.source):
        each.generation_config.repetition_penalty = 1.5
    pair.check(**inputs(model, 58))
    for each in (model, pair.source):
        each.generation_config = transformers.GenerationConfig(min_new_tokens=3, pad_token_id=0)
    pair.check(**inputs(model, 58))
    assert "generate" not in vars(copy.deepcopy(model))
    for each in (model, pair.source):
        each.model.layers[0].mlp.up_proj.weight.data[3] = 1
    pair.check(**inputs(model, 58), is_fast=False)
    pair.result.undo()
    assert not {"generate", "__getstate__"} & vars(model).keys()


def true_quality(model, source, seeds):
    """From logits that `generate` itself reports, with the source's tokens forced."""
    found = []
    for seed in seeds:
        theirs = source.generate(**inputs(source, seed), max_new_tokens=24, **DETAILS)

        def forced(tokens, scores, wanted=theirs.sequences[0]):
            return torch.where(torch.arange(200) == wanted[tokens.shape[1]], 0.0, -torch.inf)[None]

        ours = model.generate(**inputs(model, seed), max_new_tokens=24, logits_processor=[forced], **DETAILS)
        p, q = (torch.cat(each.logits).double().log_softmax(-1) for each in (theirs, ours))
        found.append((p.exp() * (p - q)).sum(-1).mean().item())
    return np.mean(found)


@pytest.mark.parametrize(
    ("tolerance", "precisions"),
    [(None, {"8-bit"}), (0.002, {"8-bit", "int16"}), (0.03, {"4-bit", "8-bit"}), (0.2, {"4-bit"})],
)
def test_each_layer_gets_the_fewest_bits_that_the_tolerance_allows(exports, tolerance, precisions):
    state = torch.get_rng_state()
    result = accelerated(model := build("llama"), exports, 8, 32, {"do_sample": True}, tolerance=tolerance)
    assert torch.equal(state, torch.get_rng_state())
    (part,) = result.report["parts"]
    assert precisions <= part["weights"].keys() and ("4-bit" in part["weights"]) == ("4-bit" in precisions)
    assert part["kl"] <= part["kl_limit"] == pytest.approx(25 * (tolerance or 0.01) ** 2)
    assert 0 < part["error"] == result.report["error"] <= (tolerance or 0.01)
    assert 0.5 < true_quality(model, build("llama"), range(70, 78)) / part["kl"] < 1.5
    assert f"KL {part['kl']:.2g}" in repr(result)


def test_a_tolerance_that_nothing_keeps_leaves_generate_alone(exports):
    result = accelerated(model := build("llama"), exports, tolerance=0)
    assert "generate" not in vars(model) and "even in int16" in result.report["reason"]


@pytest.mark.parametrize("version", ["4.46.3", "5.3.0.dev0"])
def test_an_old_transformers_is_named_and_nothing_that_it_lacks_is_imported(llama, exports, tmp_path, version):
    folder, model = llama.result.save(tmp_path / "plans"), build("llama")
    lacking = dict.fromkeys(name for name in sys.modules if name.startswith("hotlap.generation."))
    with mock.patch("transformers.__version__", version), pytest.MonkeyPatch.context() as patch:
        for name in lacking:
            patch.setitem(sys.modules, name, None)
        with mock.patch("hotlap.programs.tuning.Tuner._search", side_effect=Untunable("is a layer")):
            assert f"transformers {version}. Upgrade it to 5.4" in accelerated(model, exports).report["reason"]
        with pytest.raises(InputError, match=f"transformers {version}"):
            hotlap.accelerate(model, plans=folder)
        llama.result.save(folder)
    assert "generate" not in vars(model)


def test_a_fault_that_only_the_programs_own_calls_show_is_caught(exports):
    with mock.patch("hotlap.native.decoder.State.reorder"):
        result = accelerated(model := build("llama"), exports, tokens=12, settings={"num_beams": 4})
    assert "generate" not in vars(model) and "predictions are off" in result.report["reason"]


@pytest.mark.slow
def test_positions_that_are_scaled_with_the_length_are_not_tuned(exports):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    result = accelerated(model := build("llama", rope_parameters=rope), exports)
    assert "generate" not in vars(model) and "cannot be exported" in result.report["reason"]


@pytest.mark.slow
def test_a_model_in_bfloat16_is_judged_against_its_weights_in_float32(exports):
    result = accelerated(model := build("llama").bfloat16(), exports)
    (part,) = result.report["parts"]
    assert part["source_kl"] > 0 and true_quality(model, build("llama").bfloat16().float(), range(3)) < part["kl_limit"]
    assert (
        cache_of(model.generate(**inputs(model, 0), max_new_tokens=3, **DETAILS)).layers[0].keys.dtype == torch.bfloat16
    )


def test_the_reference_has_the_reports_keys(llama):
    documented = {key for names, _ in reference_rows("A generator") for key in quoted(names)}
    usual = {"name", "calls", "share", "model", "winner", "speedup", "error", "tolerance", "notes"}
    assert llama.result.report["parts"][0].keys() == documented | usual


def test_plans_serve_another_copy_of_the_model(pair, tmp_path):
    folder = pair.result.save(pair.result.save(tmp_path / "plans"))
    model = copy.deepcopy(pair.source)
    result = hotlap.accelerate(
        model, lambda: model.generate(**inputs(model, 1), max_new_tokens=5, do_sample=True), plans=folder
    )
    Pair(model, pair.source, result).check(**inputs(model, 59))
    assert sum(each.stat().st_size for each in folder.rglob("*")) < 4 * model.num_parameters() / 2


def test_plans_follow_the_only_generator_into_a_program_and_to_bench(llama, tmp_path):
    inner = hotlap.accelerate(app := {"model": build("llama")}, plans=llama.result.save(tmp_path / "bare"))
    assert "model" in inner.report["parts"][0]["name"] and inner.report["speedup"] is None
    Pair(app["model"], llama.source, inner).check(**inputs(llama.source, 59))
    with pytest.raises(InputError, match="this program lacks"):
        hotlap.accelerate([build("llama"), build("llama")], plans=tmp_path / "bare")
    build("llama").bfloat16().save_pretrained(tmp_path / "half")
    plans = inner.save(tmp_path / "inner")
    with pytest.raises(InputError, match="in the same dtype"):
        hotlap.bench(tmp_path / "half", plans=plans, new_tokens=3)
    build("llama").save_pretrained(tmp_path / "full")
    with mock.patch("hotlap.generation.stored.Generator.count") as count:
        assert "with plans" in hotlap.bench(tmp_path / "full", plans=plans, new_tokens=3).recipe
    assert {call.args for call in count.call_args_list} == {(None,)}  # every step was fast


def test_plans_are_refused_for_any_other_model(llama, tmp_path):
    folder = llama.result.save(tmp_path / "plans")
    other = build("llama")
    other.model.norm.weight.data[0] = 2
    with pytest.raises(InputError, match="weights or layers"):
        hotlap.accelerate(other, plans=folder)
    with pytest.raises(InputError, match="rms_norm_eps"):
        hotlap.accelerate(build("llama", rms_norm_eps=1e-3), plans=folder)
    other = build("llama")
    other.model.layers[1].self_attn.scaling = 1.0
    with pytest.raises(InputError, match="computes otherwise"):
        hotlap.accelerate(other, plans=folder)
    stage = folder / "part-1.generator" / "decoder" / "model.bin"
    stage.write_bytes(stage.read_bytes()[:-1])
    with pytest.raises(InputError, match="damaged"):
        hotlap.accelerate(build("llama"), plans=folder)
    (folder / "part-1.generator" / "notes").write_text("mine")
    with pytest.raises(InputError, match="notes would be lost"):
        llama.result.save(folder)
