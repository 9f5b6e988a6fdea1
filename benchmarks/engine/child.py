"""One engine, in a process of its own. It imports at once, then starts and measures when it is told to."""

import json
import os
import random
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

# A cell's requests, and the tokens of each one's prompt.
DECODE = {f"decode {requests}": (requests, 128) for requests in (1, 8, 64)}
PREFILL = {f"prefill {tokens}": (1, tokens) for tokens in (512, 4096)}
CELLS = DECODE | PREFILL
# With more layers a random model is chaotic, and differs as much from itself in another batch.
CHECKED_LAYERS = 4
_ROUNDS = 5
_SHORT, _LONG = 8, 56  # generated tokens; the difference of the two runs leaves out the prefill
_KV_BYTES = 14_000 * 2048  # for a layer: room for the largest cell's tokens


def serve(pipe: Connection, folder: Path, config: dict, cells: list[str], options: dict) -> None:
    os.setsid()  # so that the parent can end vLLM's own processes along with this one
    with open(folder / "engine.log", "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    from vllm import LLM
    from vllm.plugins import load_general_plugins

    from benchmarks.engine import model

    load_general_plugins()
    (folder / "config.json").write_text(json.dumps(config))
    pipe.recv()
    defaults = {
        "load_format": "random",
        "worker_extension_cls": f"{model.__name__}.Extension",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 4608,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 8192,
        "kv_cache_memory_bytes": config["num_hidden_layers"] * _KV_BYTES,
        "gpu_memory_utilization": 0.02,  # only checked against the free memory, which engines share here
        "compilation_config": {"cudagraph_capture_sizes": [1, 8, 64, 512]},
    }
    llm = LLM(str(folder), **defaults | options)
    for name in cells:  # whatever compiles on first use does so now
        _generate(llm, _prompts(llm, *CELLS[name]), _LONG if name in DECODE else 1)
    pipe.send(llm.collective_rpc("kernel_classes")[0])
    pipe.recv()
    pipe.send(_milliseconds(llm, cells))
    pipe.recv()
    pipe.send(_logprobs_with_control(llm, control=options["moe_backend"] == "itfs"))
    pipe.recv()


def _prompts(llm: Any, requests: int, tokens: int) -> list[list[int]]:
    draw, words = random.Random(requests + tokens), range(llm.model_config.get_vocab_size())
    return [draw.choices(words, k=tokens) for _ in range(requests)]


def _generate(llm: Any, prompts: list[list[int]], tokens: int, **more: int) -> list[Any]:
    from vllm import SamplingParams

    greedy = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, **more)
    return llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy, use_tqdm=False)


def _milliseconds(llm: Any, cells: list[str]) -> dict[str, list[float]]:
    """Each cell's samples. The cells take turns, so that a passing disturbance can't decide one of them."""

    def once(cell: tuple[int, int], tokens: int) -> float:
        prompts = _prompts(llm, *cell)
        began = time.perf_counter()
        _generate(llm, prompts, tokens)
        return 1000 * (time.perf_counter() - began)

    samples: dict[str, list[float]] = {name: [] for name in cells}
    for name in cells * _ROUNDS:
        if name in DECODE:
            samples[name].append((once(CELLS[name], _LONG) - once(CELLS[name], _SHORT)) / (_LONG - _SHORT))
        else:
            samples[name] += [once(CELLS[name], 1) for _ in range(3)]
    return samples


def _logprobs(llm: Any) -> list[float]:
    """Of given tokens, in steps of 1,024, 64 and 8 rows. The last two replay CUDA graphs."""
    alone = [[prompt] for prompt in _prompts(llm, 8, 64) + _prompts(llm, 32, 8)]
    return [
        position[token].logprob
        for batch in (_prompts(llm, 2, 512), *alone)
        for result in _generate(llm, batch, 1, prompt_logprobs=0)
        for token, position in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]


def _logprobs_with_control(llm: Any, control: bool) -> dict[str, Any]:
    llm.collective_rpc("keep_layers", args=(CHECKED_LAYERS,))
    answers = [_generate(llm, [prompt], 8, logprobs=0)[0].outputs[0] for prompt in _prompts(llm, 16, 16)]
    decoded = [
        [(t, step[t].logprob) for t, step in zip(a.token_ids, a.logprobs, strict=True)] for a in answers
    ]
    result = {"given": _logprobs(llm), "decoded": decoded}
    if control:
        llm.collective_rpc("zero_experts")
        result["zeroed"] = _logprobs(llm)
    return result
