"""The engines that generation.py races, and the worker process that holds one of them.

Peers run under another interpreter, so each engine imports its own packages and only when it is used.
An engine has:
    convert(job, path)     writes the model in the engine's format; a process of its own runs it once
    generate(item, count)  makes exactly `count` new tokens, and does not stop at the end token
    logits(item, tokens)   the scores before each of `tokens`, which are fed one step at a time
    build()                the version, and what the engine says about its vector instructions
"""

import ctypes
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
import traceback
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace

import numpy as np

WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


def run_module(*arguments):
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True)


class Transformers:
    def __init__(self, job, path):
        import torch
        import transformers

        torch.set_num_threads(job.threads)
        self.job = job
        if job.kind == "speech":
            self.app = transformers.pipeline("automatic-speech-recognition", job.repository, dtype=torch.float32)
            self.end = self.app.model.generation_config.eos_token_id
        else:
            loader = transformers.AutoModelForCausalLM if job.kind == "chat" else transformers.AutoModelForSeq2SeqLM
            self.app = loader.from_pretrained(job.repository, dtype=torch.float32)

    def call(self, item, **options):
        import torch

        options = {"num_beams": self.job.beams} | options
        if self.job.kind == "speech":
            # With the language given, neither side spends a pass on detecting it.
            return self.app(item, generate_kwargs={"language": "en", "task": "transcribe"} | options)
        ids = torch.from_numpy(item)[None]
        return self.app.generate(ids, attention_mask=torch.ones_like(ids), **options)

    def generate(self, item, count):
        result = self.call(item, min_new_tokens=count, max_new_tokens=count)
        if self.job.kind == "speech":
            return result
        return result[0, len(item) if self.job.kind == "chat" else 1 :].tolist()

    def logits(self, item, tokens=None):
        """Without `tokens`, along the model's own greedy path."""
        import torch
        from transformers import LogitsProcessorList

        rows = []

        def record(ids, scores):
            rows.append(scores[0].numpy().copy())
            if tokens is None:
                return scores
            forced = torch.full_like(scores, -torch.inf)
            forced[0, tokens[len(rows) - 1]] = 0
            return forced

        count = self.job.new_tokens if tokens is None else len(tokens)
        self.call(item, max_new_tokens=count, num_beams=1, logits_processor=LogitsProcessorList([record]))
        return rows

    def build(self):
        import torch

        capability = torch.backends.cpu.get_cpu_capability()
        return f"{version('transformers')} on torch {torch.__version__}, which reports {capability}"


class Hotlap(Transformers):
    @staticmethod
    def convert(job, path):
        import hotlap

        source, items = Transformers(job, None), inputs(job, "tuning")
        options = {"min_new_tokens": job.new_tokens, "max_new_tokens": job.new_tokens}
        tolerance = None if job.precision == "default" else float(job.precision)
        with tempfile.TemporaryDirectory() as empty:
            os.environ["HOTLAP_CACHE"] = empty
            start = time.monotonic()
            result = hotlap.accelerate(
                source.app, lambda: [source.call(item, **options) for item in items], tolerance=tolerance
            )
            tuning = {"seconds": time.monotonic() - start, "text": str(result), "report": result.report}
            path.mkdir()
            result.save(path / "plans")
        (path / "tuning.json").write_text(json.dumps(tuning, default=str), encoding="utf-8")

    def __init__(self, job, path):
        import hotlap

        super().__init__(job, path)
        self.result = hotlap.accelerate(self.app, plans=path / "plans")

    def build(self):
        return f"{version('hotlap')}, through transformers {version('transformers')}"

    def resident_bytes(self, count):
        """After each of `count` short generations, whose prompts and answers vary in length."""
        import psutil

        rng, items, sizes = random.Random(0), inputs(self.job, "held_out"), []
        for _ in range(count):
            item = rng.choice(items)
            self.generate(item[: rng.randint(len(item) // 16, len(item))], rng.randint(1, 16))
            sizes.append(psutil.Process().memory_info().rss)
        return sizes


class LlamaCpp:
    """Through the C API with llama.cpp's own defaults, since the Python class adds work to every token."""

    @staticmethod
    def convert(job, path):
        import llama_cpp

        path.mkdir()
        LlamaCpp.write_gguf(job.repository, path / "model.gguf")
        if job.precision != "F32":
            options = llama_cpp.llama_model_quantize_default_params()
            options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{job.precision}")
            whole = (path / "model.gguf").rename(path / "whole.gguf")
            if llama_cpp.llama_model_quantize(bytes(whole), bytes(path / "model.gguf"), ctypes.byref(options)):
                raise RuntimeError("llama_model_quantize failed")
            whole.unlink()

    @staticmethod
    def write_gguf(repository, file):
        """A Llama with tied embeddings. The F32 row's KL shows whether this is right."""
        import gguf
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file

        config = SimpleNamespace(**json.loads(Path(hf_hub_download(repository, "config.json")).read_bytes()))
        writer = gguf.GGUFWriter(file, "llama")
        writer.add_tokenizer_model("none")  # every engine is given token numbers
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_theta)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        half_head = config.hidden_size // config.num_attention_heads // 2
        for name, tensor in load_file(hf_hub_download(repository, "model.safetensors")).items():
            array = tensor.float().numpy()
            if "q_proj" in name or "k_proj" in name:
                # llama.cpp rotates neighbouring pairs, where transformers rotates the two halves of a head.
                array = array.reshape(-1, 2, half_head, config.hidden_size).swapaxes(1, 2).reshape(array.shape)
            writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def __init__(self, job, path):
        import llama_cpp as api

        api.llama_backend_init()
        model = api.llama_model_load_from_file(bytes(path / "model.gguf"), api.llama_model_default_params())
        if not model:
            raise RuntimeError("llama.cpp could not load the model")
        options = api.llama_context_default_params()
        options.n_threads = options.n_threads_batch = job.threads
        self.api, self.context = api, api.llama_init_from_model(model, options)
        self.width = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))

    def start(self, item):
        self.api.llama_memory_clear(self.api.llama_get_memory(self.context), False)
        return self.feed(item.tolist())

    def feed(self, tokens):
        array = (self.api.llama_token * len(tokens))(*tokens)
        if self.api.llama_decode(self.context, self.api.llama_batch_get_one(array, len(tokens))):
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(self.api.llama_get_logits_ith(self.context, -1), (self.width,))

    def generate(self, item, count):
        tokens = [int(self.start(item).argmax())]
        while len(tokens) < count:
            tokens.append(int(self.feed(tokens[-1:]).argmax()))
        return tokens

    def logits(self, item, tokens):
        return [self.start(item).copy(), *(self.feed([token]).copy() for token in tokens[:-1])]

    def build(self):
        features = re.findall(r"(\w+) = 1", self.api.llama_print_system_info().decode())
        return f"llama-cpp-python {self.api.__version__}, built with {' '.join(features)}"


class CTranslate2:
    @staticmethod
    def convert(job, path):
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(job.repository).convert(str(path), quantization=job.precision.removesuffix("-mkl"))

    def __init__(self, job, path):
        if job.precision.endswith("-mkl"):
            os.environ["CT2_USE_MKL"] = "1"  # the default on Intel's CPUs only, and int16 needs it
        os.environ["CT2_VERBOSE"] = "1"  # it then logs the instructions and libraries that it chose
        import ctranslate2

        self.job, self.api = job, ctranslate2
        loader = {"chat": ctranslate2.Generator, "text": ctranslate2.Translator, "speech": ctranslate2.models.Whisper}
        precision = job.precision.removesuffix("-mkl")
        self.model = loader[job.kind](str(path), compute_type=precision, intra_threads=job.threads)
        self.words = json.loads(next(path.glob("*vocabulary.json")).read_bytes())
        if job.kind == "speech":
            import torch
            from transformers import WhisperProcessor

            torch.set_num_threads(1)  # or its idle threads would spin on CTranslate2's cores
            self.processor = WhisperProcessor.from_pretrained(job.repository)

    def spell(self, tokens):
        return [self.words[token] for token in tokens]

    def features(self, clip):
        features = self.processor.feature_extractor(clip, sampling_rate=16000, return_tensors="np").input_features
        return self.api.StorageView.from_array(np.ascontiguousarray(features))

    def generate(self, item, count):
        beams = self.job.beams
        if self.job.kind == "chat":
            options = {"min_length": count, "max_length": count, "include_prompt_in_result": False}
            return self.model.generate_batch([self.spell(item)], beam_size=beams, **options)[0].sequences_ids[0]
        if self.job.kind == "text":
            options = {"min_decoding_length": count, "max_decoding_length": count}
            return self.model.translate_batch([self.spell(item)], beam_size=beams, **options)[0].hypotheses[0]
        options = {"max_length": self.whisper_length(count)}
        options["suppress_tokens"] = [-1, self.processor.tokenizer.eos_token_id]
        result = self.model.generate(self.features(item), [WHISPER_START], beam_size=beams, **options)[0]
        self.processor.tokenizer.decode(result.sequences_ids[0])  # as the pipeline does
        return result.sequences_ids[0]

    def logits(self, item, tokens):
        """It takes given tokens through its decoding loop, one a step."""
        options = {"beam_size": 1, "return_logits_vocab": True}
        if self.job.kind == "chat":
            words = self.spell([*item, *tokens])
            options |= {"max_length": len(words) - 1, "return_end_token": True}
            rows = self.model.generate_batch([words], **options)[0].logits[0][len(item) - 1 :]
        elif self.job.kind == "text":
            options |= {"max_decoding_length": len(tokens), "min_decoding_length": 0, "return_end_token": True}
            rows = self.model.translate_batch([self.spell(item)], [self.spell(tokens)], **options)[0].logits[0]
        else:
            options |= {"max_length": self.whisper_length(len(tokens)), "suppress_tokens": [], "suppress_blank": False}
            prompt = WHISPER_START + self.spell(tokens)
            rows = self.model.generate(self.features(item), [prompt], **options)[0].logits[0]
        return [np.array(row).ravel() for row in rows]

    @staticmethod
    def whisper_length(count):
        """It makes at most half of max_length, and at most what the start tokens leave of it."""
        return max(2 * count, count + len(WHISPER_START) - 1)

    def build(self):
        log = Path(self.job.log).read_text(errors="replace")
        chosen = re.findall(r"- ((?:Selected ISA|SGEMM backend|GEMM_S8 backend): \w+)", log)
        return f"{self.api.__version__}, {', '.join(chosen)}"


class OrtGenAi:
    @staticmethod
    def convert(job, path):
        # Otherwise it scores the whole vocabulary at every position of the prompt.
        extra = ["prune_lm_head=true", "hf_token=false"]
        if job.precision == "int4-mixed":
            extra.append("algo_config=k_quant_mixed")
        from huggingface_hub import hf_hub_download

        source = Path(hf_hub_download(job.repository, "model.safetensors")).parent
        with tempfile.TemporaryDirectory() as scratch:
            options = ["-i", source, "-o", path, "-p", job.precision.removesuffix("-mixed"), "-e", "cpu", "-c", scratch]
            run_module("onnxruntime_genai.models.builder", *options, "--extra_options", *extra)

    def __init__(self, job, path):
        import onnxruntime_genai as api

        config = api.Config(str(path))
        config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": job.threads}}}}))
        self.api, self.model = api, api.Model(config)

    def start(self, item, count, **search):
        options = self.api.GeneratorParams(self.model)
        options.set_search_options(do_sample=False, max_length=len(item) + count, **search)
        generator = self.api.Generator(self.model, options)
        generator.append_tokens(item.astype(np.int32))
        return generator

    def generate(self, item, count):
        generator = self.start(item, count, min_length=len(item) + count)
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)[len(item) :].tolist()

    def logits(self, item, tokens):
        generator = self.start(item, len(tokens))
        rows = [generator.get_logits().ravel().copy()]
        for token in tokens[:-1]:
            generator.append_tokens(np.array([token], np.int32))
            rows.append(generator.get_logits().ravel().copy())
        return rows

    def build(self):
        return (
            f"{self.api.__version__} on ONNX Runtime {version('onnxruntime')}, "
            "which picks kernels for the CPU as it starts and does not say which"
        )


class OpenVinoGenAi:
    @staticmethod
    def convert(job, path):
        options = ["--model", job.repository, "--task", "text-generation-with-past", "--weight-format", job.precision]
        if job.precision == "int4":
            options += ["--group-size", 64]  # the default of 128 does not divide this model's width
        run_module("optimum.commands.optimum_cli", "export", "openvino", *options, path)

    def __init__(self, job, path):
        import openvino
        import openvino_genai

        self.api, self.core, self.path = openvino_genai, openvino, path
        self.properties = {"INFERENCE_NUM_THREADS": job.threads}
        # Its other backend would remember prompts from one round to the next.
        self.pipeline = openvino_genai.LLMPipeline(path, "CPU", ATTENTION_BACKEND="SDPA", **self.properties)

    def generate(self, item, count):
        config = self.api.GenerationConfig(max_new_tokens=count, ignore_eos=True)
        return self.pipeline.generate(self.core.Tensor(item[None]), config).tokens[0]

    def compiled(self):
        return self.core.Core().compile_model(self.path / "openvino_model.xml", "CPU", self.properties)

    def logits(self, item, tokens):
        if not hasattr(self, "request"):
            self.request = self.compiled().create_infer_request()
        self.request.reset_state()
        rows, seen = [], 0
        for ids in [item, *([token] for token in tokens[:-1])]:
            feed = {
                "input_ids": np.array([ids], np.int64),
                "attention_mask": np.ones((1, seen + len(ids)), np.int64),
                "position_ids": np.arange(seen, seen + len(ids))[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            rows.append(self.request.infer(feed)["logits"][0, -1].copy())
            seen += len(ids)
        return rows

    def build(self):
        nodes = [node.get_rt_info() for node in self.request.get_compiled_model().get_runtime_model().get_ops()]
        kernels = {each["primitiveType"].astype(str) for each in nodes if each["layerType"] == "FullyConnected"}
        return (
            f"{version('openvino-genai')}, matrix kernels {' '.join(sorted(kernels))}. "
            "It gives no logits, so the quality is that of the same files in OpenVINO's runtime"
        )


ENGINES = {
    "transformers": Transformers,
    "hotlap": Hotlap,
    "llama.cpp": LlamaCpp,
    "ctranslate2": CTranslate2,
    "onnxruntime-genai": OrtGenAi,
    "openvino-genai": OpenVinoGenAi,
}


def inputs(job, which):
    return list(np.load(Path(job.folder, f"{which}.npz")).values())


def log_softmax(scores):
    shifted = scores.astype(np.float64) - scores.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Worker:
    """Each method answers one request."""

    def __init__(self, job):
        self.job, self.items = job, inputs(job, "held_out")

    def convert(self, path):
        ENGINES[self.job.engine].convert(self.job, Path(path))

    def load(self, path):
        self.engine = ENGINES[self.job.engine](self.job, Path(path))

    def write_reference(self):
        np.savez(Path(self.job.folder, "reference.npz"), *(np.array(self.engine.logits(item)) for item in self.items))

    def quality(self):
        divergences, agreements = [], []
        for item, want in zip(self.items, inputs(self.job, "reference"), strict=True):
            got = np.array(self.engine.logits(item, want.argmax(-1).tolist()), np.float32)
            if got.shape != want.shape:
                raise RuntimeError(f"it gave logits of shape {got.shape}, not {want.shape}")
            banned = np.isneginf(want)  # Whisper's settings rule out some tokens
            got[banned] = -np.inf
            source, engine = (np.where(banned, 0, log_softmax(each)) for each in (want, got))
            divergences += (np.exp(source) * (source - engine)).sum(-1).tolist()
            agreements += (got.argmax(-1) == want.argmax(-1)).tolist()
        return {"kl": float(np.mean(divergences)), "top": float(np.mean(agreements)), "positions": len(agreements)}

    def build(self):
        return self.engine.build()

    def time(self, number, counts):
        """Seconds for each call. Each has another prompt, so that no engine can reuse the last one's work."""
        seconds, items = [], itertools.islice(itertools.cycle(self.items), number * len(counts), None)
        for count, item in zip(counts, items, strict=False):
            start = time.perf_counter()
            tokens = self.engine.generate(item, count)
            seconds.append(time.perf_counter() - start)
            if isinstance(tokens, list) and len(tokens) != count:  # a pipeline gives only text
                raise RuntimeError(f"it made {len(tokens)} tokens, not {count}")
        return seconds

    def resident_bytes(self, count):
        return self.engine.resident_bytes(count)


def serve(job):
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the engines print goes to the log
    worker = Worker(job)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            reply = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            traceback.print_exc()
            reply = {"error": f"{type(error).__name__}: {error}".splitlines()[0][:200]}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve(SimpleNamespace(**json.loads(sys.argv[1])))
