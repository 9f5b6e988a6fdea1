"""Whole models in the real server, started as a user starts it, against transformers."""

import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import requests
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.engines import checkpoints, reference

FLAGS = """
    --moe-runner-backend itfs --device cpu --host 127.0.0.1 --attention-backend torch_native
    --sampling-backend pytorch --grammar-backend none --disable-overlap-schedule --disable-radix-cache
    --context-length 128 --max-total-tokens 512 --max-running-requests 2 --skip-server-warmup
""".split()  # noqa: SIM905
QUESTION = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
ROUTES = "itfs also runs the router's top-k."
DOWN = re.compile(r"(experts\.\d+\.down_proj\.|experts\.down_proj_|output_linear\.)(?!weight_(shape|global))")


class Server:
    def __init__(self, model, folder):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.model, self.folder, self.log = Path(model), folder, folder / "server.log"
        self.key = secrets.token_hex()  # SGLang updates weights only for its administrator

    def post(self, route, **request):
        url, headers = f"http://127.0.0.1:{self.port}/{route}", {"Authorization": f"Bearer {self.key}"}
        reply = requests.post(url, json=request, headers=headers, timeout=600)
        assert reply.ok, reply.text + self.log.read_text()
        return reply.json()

    def generate(self, prompts):
        greedy = {"temperature": 0, "max_new_tokens": reference.STEPS, "ignore_eos": True}
        answers = self.post("generate", input_ids=prompts, sampling_params=greedy, return_logprob=True)
        return [
            [(token, logprob) for logprob, token, _ in a["meta_info"]["output_token_logprobs"]]
            for a in answers
        ]

    def zero_experts(self):
        """Through SGLang's own update of the weights, which loads them into the tensors that itfs holds."""
        (update := self.folder / "update").mkdir()
        shutil.copy(self.model / "config.json", update)
        stored = (item for file in self.model.glob("*.safetensors") for item in load_file(file).items())
        zeros = {name: torch.zeros_like(tensor) for name, tensor in stored if DOWN.search(name)}
        save_file(zeros, update / "model.safetensors")
        self.post("update_weights_from_disk", model_path=str(update))

    def check(self, model, announcement, ranks=1, prompts=reference.PROMPTS):
        """Checks the tokens, that each rank announced itfs once, and that zeroed experts fail."""
        steps = self.generate(prompts)
        reference.check(model, prompts, steps)
        assert self.log.read_text().count(f"runs the experts: {announcement} activations") == ranks
        self.zero_experts()
        with pytest.raises(AssertionError, match=r"off by|trails"):
            reference.check(model, prompts, self.generate(prompts))
        return steps


@contextmanager
def serve(model, folder, *flags):
    server = Server(model, folder)
    command = [sys.executable, "-m", "sglang.launch_server", f"--model-path={model}", f"--port={server.port}"]
    command.append(f"--admin-api-key={server.key}")
    with server.log.open("w") as log:
        eager = os.environ | {"TORCHDYNAMO_DISABLE": "1"}  # SGLang would spend minutes compiling its router
        process = psutil.Popen([*command, *FLAGS, *flags], env=eager, stdout=log, stderr=subprocess.STDOUT)
    try:
        deadline = time.monotonic() + 900
        while "ready to roll" not in server.log.read_text():
            assert process.poll() is None and time.monotonic() < deadline, server.log.read_text()[-8000:]
            time.sleep(0.5)
        yield server
    finally:
        if process.poll() is None:
            for each in [*process.children(recursive=True), process]:
                each.kill()
            process.wait()


@pytest.mark.parametrize(
    "form, announcement",
    [
        ("bf16", "bf16 weights, 16-bit"),
        pytest.param("fp8_block", "fp8 weights, 8-bit or 16-bit", marks=pytest.mark.ci),
        ("int8", "int8 weights, 8-bit or 16-bit"),
        ("int4", "uint4 weights, 16-bit"),
        ("mxfp4", "mxfp4 weights, 16-bit"),
    ],
)
def test_a_tiny_model_generates_what_transformers_does(form, announcement, tmp_path):
    checkpoint = checkpoints.make(form, tmp_path / "model")
    with serve(checkpoint.path, tmp_path, "--skip-tokenizer-init") as server:
        server.check(checkpoint.reference, announcement)
    assert ROUTES in server.log.read_text()


@pytest.mark.parametrize(
    "form, announcement, flags",
    [
        ("fp8_block", "fp8 weights, 8-bit or 16-bit", []),
        ("bf16", "bf16 weights, 16-bit", ["--ep-size=2"]),
        ("int4_zp", "uint4 weights, 16-bit", ["--ep-size=2", "--ep-num-redundant-experts=4"]),
    ],
    ids=["tensor parallel", "expert parallel", "redundant experts"],
)
def test_two_ranks(form, announcement, flags, tmp_path):
    checkpoint = checkpoints.make(form, tmp_path / "model")
    with serve(checkpoint.path, tmp_path, "--skip-tokenizer-init", "--tp-size=2", *flags) as server:
        server.check(checkpoint.reference, announcement, ranks=2)


def test_a_grouped_router_runs_in_the_layers_call_beside_sglangs_shared_expert(tmp_path):
    checkpoint = checkpoints.make("bf16", tmp_path / "model", model=checkpoints.glm4)
    with serve(checkpoint.path, tmp_path, "--skip-tokenizer-init") as server:
        server.check(checkpoint.reference, "bf16 weights, 16-bit")
    assert ROUTES in server.log.read_text()


def test_granite_answers(tmp_path):
    path = snapshot_download(reference.GRANITE, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    prompt = AutoTokenizer.from_pretrained(path).apply_chat_template(QUESTION, add_generation_prompt=True)
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    with serve(path, tmp_path) as server:
        reply = server.post("v1/chat/completions", model=path, messages=QUESTION, temperature=0, max_tokens=6)
        server.check(model, "bf16 weights, 16-bit", prompts=[prompt["input_ids"]])
    assert "Paris" in reply["choices"][0]["message"]["content"]
