"""Whole models in the real engine, against transformers."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import requests
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.distributed import cleanup_dist_env_and_memory

from tests.engines import checkpoints, reference

OPTIONS = {
    "moe_backend": "itfs",
    "worker_cls": "tests.engines.vllm.worker.Worker",
    "enforce_eager": True,
    "max_model_len": 128,
    "max_num_seqs": 2,
    "kv_cache_memory_bytes": 2**25,
    "compilation_config": {"custom_ops": ["none", "-quant_fp8"]},
    "kernel_config": {"enable_jit_warmup": False},
}
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
# Each form of checkpoint: the format that itfs must see, and whether the activations must keep 16 bits.
EXPECTED = {
    "bf16": ("bf16", True),
    "fp16": ("fp16", True),
    "fp8_block": ("fp8", False),
    "fp8_channel": ("fp8", False),
    "fp8_tensor": ("fp8", False),
    "int8": ("int8", False),
    "int8_a16": ("int8", True),
    **dict.fromkeys(("int4", "int4_zp", "gptq", "awq"), ("uint4", True)),
    **dict.fromkeys(("nvfp4", "nvfp4_modelopt"), ("nvfp4", True)),
    **dict.fromkeys(("mxfp4", "mxfp4_quark"), ("mxfp4", True)),
    "mxfp8": ("mxfp8", True),
}


@contextmanager
def engine(path, **options):
    llm = LLM(path, skip_tokenizer_init=True, enable_prefix_caching=False, **OPTIONS | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()


@contextmanager
def server(path, log, **options):
    """Runs `vllm serve` on loopback, and gives a function that returns its greedy answer to a request."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("vllm"), "serve", path, "--host=127.0.0.1", f"--port={port}"]
    for name, value in (OPTIONS | options).items():
        flag = f"--{name.replace('_', '-')}"
        command += [flag] if value is True else [flag, value if isinstance(value, str) else json.dumps(value)]

    def ask(route, **request):
        request |= {"temperature": 0, "max_tokens": reference.STEPS}
        reply = requests.post(f"http://127.0.0.1:{port}/v1/{route}", json=request, timeout=300)
        assert reply.ok, reply.text
        return reply.json()["choices"][0]

    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            deadline = time.monotonic() + 600
            while "Application startup complete" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(1)
            yield ask
        finally:
            process.terminate()


def generate(llm, prompts):
    greedy = SamplingParams(
        temperature=0, max_tokens=reference.STEPS, ignore_eos=True, logprobs=0, detokenize=False
    )
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)
    answers = [result.outputs[0] for result in results]
    return [[(t, step[t].logprob) for t, step in zip(a.token_ids, a.logprobs, strict=True)] for a in answers]


def check(llm, model, format, a16, prompts=reference.PROMPTS, tolerance=reference.TOLERANCE):
    """Checks the tokens, that itfs made them from vLLM's own tensors, and that zeroed experts fail."""
    steps = generate(llm, prompts)
    reference.check(model, prompts, steps, tolerance)
    layers = [layer for rank in llm.collective_rpc("what_ran") for layer in rank]
    assert {(layer["format"], layer["a16"], layer["in_place"]) for layer in layers} == {(format, a16, True)}

    llm.collective_rpc("zero_experts")
    with pytest.raises(AssertionError, match=r"off by|trails"):
        reference.check(model, prompts, generate(llm, prompts), tolerance)
    return steps, layers


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=[pytest.mark.ci] * (form == "fp8_block")) for form in EXPECTED]
)
def test_each_form_of_checkpoint_generates_what_transformers_does_and_again_after_a_reload(
    form, tmp_path, announced
):
    checkpoint = checkpoints.make(form, tmp_path)
    with engine(checkpoint.path, dtype=checkpoint.dtype) as llm:
        steps, _ = check(llm, checkpoint.reference, *EXPECTED[form])
        llm.collective_rpc("reload_weights")
        assert generate(llm, reference.PROMPTS) == steps
        assert all(layer["in_place"] for layer in llm.collective_rpc("what_ran")[0])
    line, routing = announced
    assert routing == "itfs also runs the router's top-k."
    assert f"{EXPECTED[form][0]} weights" in line and "not been measured" in line


def test_under_torch_compile_with_the_linear_layers_on_fp8_gemm(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    checkpoint = checkpoints.make("fp8_block_linear", tmp_path / "model")
    with engine(checkpoint.path, enforce_eager=False) as llm:
        assert compilation_counter.num_models_seen
        assert llm.collective_rpc("linear_kernels") == [["ItfsLinear"] * 2 * checkpoints.LAYERS]
        check(llm, checkpoint.reference, "fp8", False)


@pytest.mark.parametrize(
    "form, expert_parallel, shape",
    [
        ("fp8_block", False, [8, 256]),
        ("int4_zp", False, [8, 256]),
        ("bf16", True, [4, 512]),
        ("int8", True, [4, 512]),
    ],
)
def test_two_ranks(form, expert_parallel, shape, tmp_path):
    checkpoint = checkpoints.make(form, tmp_path)
    with engine(checkpoint.path, tensor_parallel_size=2, enable_expert_parallel=expert_parallel) as llm:
        _, layers = check(llm, checkpoint.reference, *EXPECTED[form])
    assert [layer["shape"] for layer in layers] == [shape] * 2 * checkpoints.LAYERS


@pytest.mark.parametrize(
    "form, options",
    [("bf16", {"tensor_parallel_size": 2}), ("fp8_block_linear", {"enforce_eager": False})],
    ids=["two ranks", "compiled"],
)
def test_a_grouped_router_and_a_shared_expert_run_in_the_layers_call(form, options, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    checkpoint = checkpoints.make(form, tmp_path / "model", model=checkpoints.glm4)
    with engine(checkpoint.path, **options) as llm:
        steps, layers = check(llm, checkpoint.reference, *EXPECTED[form.removesuffix("_linear")])
        assert all(layer["routes"] and layer["shared"] for layer in layers)
        llm.collective_rpc("reload_weights")
        assert generate(llm, reference.PROMPTS) == steps


def test_gpt_oss_in_mxfp4_compiled_and_with_hoppers_kernel_for_the_logits(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    monkeypatch.setattr("itfs.integrations.vllm.internals.is_hopper", lambda: True)
    checkpoint = checkpoints.make_gpt_oss(tmp_path)
    with engine(checkpoint.path, enforce_eager=False) as llm:
        _, layers = check(llm, checkpoint.reference, "mxfp4", True)
    assert all(layer["routes"] for layer in layers)


def test_granite_answers():
    tokenizer = AutoTokenizer.from_pretrained(reference.GRANITE)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    model = AutoModelForCausalLM.from_pretrained(reference.GRANITE, dtype=torch.float32)
    with engine(reference.GRANITE) as llm:
        (steps,), _ = check(llm, model, "bf16", True, [prompt])
    assert "Paris" in tokenizer.decode([token for token, _ in steps])


def test_granite_answers_over_http_from_a_bundle(tmp_path, monkeypatch):
    build = ["build", "--model", reference.GRANITE, "--arch", "cpu", "-o", tmp_path / "bundle"]
    subprocess.run([sys.executable, "-m", "itfs", *build], check=True)
    monkeypatch.setenv("ITFS_BUNDLE", str(tmp_path / "bundle"))
    monkeypatch.setenv("ITFS_NO_JIT", "1")
    with server(reference.GRANITE, tmp_path / "log") as ask:
        answer = ask("chat/completions", messages=QUESTION)
    assert "Paris" in answer["message"]["content"]
    assert (tmp_path / "log").read_text().count("runs the experts: bf16 weights") == 1


@pytest.mark.parametrize("zeroed", [False, True])
def test_two_data_parallel_ranks_through_vllms_dispatcher(zeroed, tmp_path):
    checkpoint = checkpoints.make("fp8_block", tmp_path / "model", zeroed)
    options = {"data_parallel_size": 2, "enable_expert_parallel": True, "skip_tokenizer_init": True}
    with server(checkpoint.path, tmp_path / "log", api_server_count=1, **options) as ask:
        more = {
            "logprobs": 0,
            "ignore_eos": True,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        answers = [ask("completions", prompt=prompt, **more) for prompt in reference.PROMPTS]
    log = (tmp_path / "log").read_text()
    assert "NaiveDPEP" in log and log.count("runs the experts: fp8 weights") == 2
    steps = [list(zip(a["token_ids"], a["logprobs"]["token_logprobs"], strict=True)) for a in answers]
    with pytest.raises(AssertionError, match=r"off by|trails") if zeroed else nullcontext():
        reference.check(checkpoint.reference, reference.PROMPTS, steps)
