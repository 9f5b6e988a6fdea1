"""Runs the operations on made-up data, to check them against the reference and to time them."""

import os
import platform
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import itfs
from itfs import catalogue, reference
from itfs.cli.input.json_input import InputError
from itfs.cli.input.model_config import Layer
from itfs.cli.input.quantization import Quantization
from itfs.errors import Error
from itfs.formats import FORMATS
from itfs.modes import MODES
from itfs.ops import checks
from itfs.reference import cases
from itfs.runtime import calls, devices
from itfs.runtime.library import find, serving
from itfs.tuning.trial import Trial

Case = dict[str, Any]

_CHECKED_TOKENS = 32
_TIMED_CALLS = 15


def all_devices() -> list[torch.device]:
    """The best comes first."""
    return [*(torch.device("cuda", index) for index in range(torch.cuda.device_count())), torch.device("cpu")]


def pick_device(name: str | None) -> torch.device:
    known = {str(device): device for device in all_devices()}
    name = "cuda:0" if name == "cuda" else name or next(iter(known))
    if name not in known:
        raise InputError(f"--device {name} is not here; this machine has {', '.join(known)}")
    if known[name].type == "cuda":
        torch.cuda.set_device(known[name])
    return known[name]


def versions() -> str:
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return (
        f"itfs {itfs.__version__}, torch {torch.__version__}, {runtime}, "
        f"Python {platform.python_version()}, {platform.platform()}"
    )


def describe(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU, threads: {torch.get_num_threads()}"
    return f"{torch.cuda.get_device_name(device)} ({devices.arch_of(device)})"


def layer_cases(layer: Layer, kind: Quantization, tokens: list[int], device: torch.device) -> Iterator[Case]:
    """asm_moe's arguments on the first rank, for each number of tokens."""
    element_bytes = FORMATS[kind.weights].bits / 8
    needed = layer.experts * (2 + layer.gate.gated) * layer.hidden * layer.inter * element_bytes
    _require_memory(needed, device, f"the layer's {kind} weights take", "Split it with --tp or --ep.")
    # The input and the routing start as float32.
    needed += max(tokens) * (6 * layer.hidden + 4 * layer.all_experts)
    _require_memory(needed, device, f"with {max(tokens):,} tokens the layer takes over", "Use fewer tokens.")
    case = cases.moe_case(
        kind.as_mode,
        tokens=max(tokens),
        experts=layer.experts,
        hidden=layer.hidden,
        inter=layer.inter,
        gated=layer.gate.gated,
        activation=itfs.Gate(layer.gate.activation, **layer.gate.arguments),
        interleaved=layer.interleaved,
        bias=layer.bias,
        device=device,
    )
    case |= cases.routing(max(tokens), layer.all_experts, layer.topk, device=device)
    if layer.ranks > 1:
        case["expert_mask"] = (torch.arange(layer.all_experts, device=device) < layer.experts).int()
        case["topk_ids"][0, 0] = 0  # a few tokens might miss this rank, leaving nothing to check or time
    return (cases.token_rows(case, slice(count)) for count in tokens)


def gemm_calls(n: int, k: int, rows: list[int], device: torch.device) -> list[Callable[[], object]]:
    """For each number of rows: fp8_gemm, and mm_fp8 with plain and with prepared weights."""
    m = max(rows)
    needed = 16 * (n * k + m * k + m * n)  # the data is made in float32, and checked in float64
    _require_memory(needed, device, f"tuning {n}x{k} takes about", "Lower --max-tokens, or the sizes.")
    found: list[Callable[[], object]] = []
    # FNUZ is gfx942's native FP8, and servers convert a checkpoint to it as they load it.
    for dtype in (cases.FP8, cases.FNUZ) if devices.arch_of(device) == "gfx942" else (cases.FP8,):
        case = cases.gemm_case(m=m, n=n, k=k, dtype=dtype, device=device)
        (a, a_scale), (b, _) = case["lhs"], case["rhs"]
        forms = [b, itfs.prepare_low_latency_gemm_weights(b)] if n % 32 == 0 and k % 128 == 0 else [b]
        for count in rows:
            found.append(partial(itfs.fp8_gemm, (a[:count], a_scale[:count]), case["rhs"]))
            found += [partial(itfs.mm_fp8, a[:count], form, 2.0**-16) for form in forms]
    return found


def run_moe(case: Case) -> tuple[float, float, str]:
    """The worst error among a sample of the rows, the error allowed, and the kernels that ran."""
    with calls.recorded() as seen:
        got = itfs.asm_moe(**case)
    rows = slice(None, None, -(-len(got) // _CHECKED_TOKENS))
    sample = cases.token_rows(case, rows)
    want = reference.moe(**sample)
    problem, choice = seen[0]
    error = reference.worst_row_error(got[rows], want)
    kernels = f"moe_{problem.weights}: {problem.plan(choice).description}"
    return error, reference.moe_bound(sample, want), kernels


def microseconds(case: Case) -> float:
    """The median time of a call like this one, by the tuner's method."""
    with calls.recorded() as seen:
        itfs.asm_moe(**case)
    problem, choice = seen[0]
    return Trial(problem).microseconds([choice], _TIMED_CALLS)[0]


def try_library(arch: str, name: str) -> tuple[bool, str]:
    """Whether the library that a call finds under this name was run, and how it went.

    Raises Error for a wrong result.
    """
    sized = re.fullmatch(r"(gemm_\w+)_(\d+)x(\d+)", name)
    general, n, k = sized.groups() if sized else (name, None, None)
    config = next((config for config in catalogue.configs(arch) if config.name == general), None)
    if config is None:  # a user's kernel, or a library from a later release
        return False, "not run: there is no reference for it"
    archs = ((device, _arch_or_none(device)) for device in all_devices())
    device = next(
        (each for each, own in archs if own and serving(config.op, config.weights, own) == config), None
    )
    if device is None:
        return False, f"not run: no {arch} device here"
    if config.op == "sorting":
        _try_sorting(device)
        if not find(config).has("router"):  # it is from the first release
            return True, f"exact on {device}"
        _try_router(device)
        return True, f"exact on {device}, and the router agrees"
    weights = config.weights
    results = _try_moe(weights, device) if config.op == "moe" else _try_gemm(weights, n, k, device)
    error, bound = max(results, key=lambda result: result[0] / result[1])
    if error > bound:
        raise Error(f"a row is off by {error:.2%} on {device}; at most {bound:.2%} is allowed")
    return True, f"worst row error {error:.2%} on {device} (allowed {bound:.2%})"


def _try_moe(weights: str, device: torch.device) -> Iterator[tuple[float, float]]:
    for mode in (mode for mode in (weights, f"{weights}_block", f"{weights}_zero") if mode in MODES):
        for tokens in (3, 1100):  # for the few-row and the many-row kernels
            yield run_moe(cases.moe_case(mode, tokens=tokens, device=device))[:2]


def _try_gemm(
    weights: str, n: str | None, k: str | None, device: torch.device
) -> Iterator[tuple[float, float]]:
    dtype = checks.stored(FORMATS[weights])[0]
    sizes: Case = {"n": int(n), "k": int(k)} if n and k else {}
    for layout in ("normal",) if sizes else cases.GEMM_LAYOUTS:
        for rows in (3, 256):
            case = cases.gemm_case(layout, m=rows, dtype=dtype, device=device, **sizes)
            want = reference.gemm(**case)
            multiply = itfs.fp8_gemm if layout in ("normal", "batched") else itfs.fp8_grouped_gemm
            with calls.forced(0, fixed_n_k=bool(sizes)):
                got = multiply(**case, out=torch.zeros_like(want, dtype=torch.bfloat16))
            yield reference.worst_row_error(got, want), reference.BOUND_GEMM


def _try_sorting(device: torch.device) -> None:
    tokens, experts, topk, block = 70, 5, 2, 32
    routing = cases.routing(tokens, experts, topk, device=device)
    entries, weights, owners, valid = (t.tolist() for t in itfs.moe_sorting(**routing, num_experts=experts))
    got = [(entries[i], owners[i // block], weights[i]) for i in range(valid[0]) if entries[i] >> 24 < topk]
    ids, weight = routing["topk_ids"].tolist(), routing["topk_weight"].tolist()
    want = [(slot << 24 | t, ids[t][slot], weight[t][slot]) for t in range(tokens) for slot in range(topk)]
    if sorted(got) != sorted(want):
        raise Error(f"the tokens are sorted wrongly on {device}")


def _try_router(device: torch.device) -> None:
    draw = cases.Draw("cpu", seed=0)
    logits, bias = draw.normal(70, 96), draw.normal(96) / 8
    router = itfs.Router(6, scores="sigmoid", selection_bias=bias, groups=8, top_groups=3, group_top=2)
    want_weights, want_ids = reference.route(router, logits)
    weights, ids = (result.cpu() for result in router.to(device)(logits.to(device)))
    if not torch.equal(ids, want_ids) or not torch.allclose(weights.double(), want_weights, rtol=1e-5):
        raise Error(f"the router chooses or weights wrongly on {device}")


def _arch_or_none(device: torch.device) -> str | None:
    try:
        return devices.arch_of(device)
    except Error:
        return None


def _require_memory(needed: float, device: torch.device, subject: str, remedy: str) -> None:
    if device.type == "cpu":
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        memory = torch.cuda.get_device_properties(device).total_memory
    if needed > 0.8 * memory:
        raise InputError(f"{subject} {needed / 1e9:.1f} GB, and {device} has {memory / 1e9:.1f} GB. {remedy}")
