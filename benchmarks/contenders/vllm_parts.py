"""vLLM's kernels, loaded file by file: those of 0.35, and for weight-only cells those of 0.36.

Importing vLLM takes dozens of packages and one exact torch. Its kernels need neither, so the few
source files that hold them are run with a stand-in for the rest of vLLM.
"""

import builtins
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.cells import GPT_OSS_GATE, SCALE_BLOCK, Gate

FP8 = torch.float8_e4m3fn
_FP8_MAX = 448.0
_folder = Path("vllm")


def use_folder(package: Path) -> None:
    global _folder
    _folder = package
    # Some of its functions try an optional import on every call; this makes that fail at once.
    sys.modules["vllm"] = None  # type: ignore[assignment]


def moe_folder() -> Path:
    return _folder / "model_executor/layers/fused_moe"


@functools.cache
def ops() -> SimpleNamespace:
    for library in ("_C", "_moe_C"):
        torch.ops.load_library(str(_folder / f"{library}_stable_libtorch.abi3.so"))
    return SimpleNamespace(core=torch.ops._C, moe=torch.ops._moe_C)


@functools.cache
def third_party(module: str) -> Any:
    """From the packages that vLLM has copies of."""
    sys.path.insert(0, str(_folder / "third_party"))
    return importlib.import_module(module)


def _load(path: Path, **provided: Any) -> ModuleType:
    """Runs one file. What it imports from vLLM comes from `provided`, or is a mock."""
    triton, language = importlib.import_module("triton"), importlib.import_module("triton.language")
    rest_of_vllm = mock.MagicMock(
        triton=triton,
        tl=language,
        cdiv=lambda size, block: -(-size // block),
        round_up=lambda size, block: size + -size % block,
        **provided,
    )
    real_import = builtins.__import__

    def import_or_stand_in(name: str, *args: Any, **kwargs: Any) -> Any:
        return rest_of_vllm if name.partition(".")[0] == "vllm" else real_import(name, *args, **kwargs)

    spec = importlib.util.spec_from_file_location(f"vllm_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with mock.patch("builtins.__import__", import_or_stand_in):
        spec.loader.exec_module(module)
    return module


def _never(*args: Any, **kwargs: Any) -> bool:
    return False


@functools.cache
def triton_moe() -> Any:
    """fused_moe.py, with the answers that vLLM's own helpers give by default."""
    major = torch.cuda.get_device_capability()[0]
    importlib.import_module("triton").set_allocator(
        lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda")
    )
    align = _load(moe_folder() / "moe_align_block_size.py", _custom_ops=ops().moe)
    return _load(
        moe_folder() / "fused_moe.py",
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False),
        current_platform=SimpleNamespace(
            is_cuda=lambda: True,
            is_rocm=_never,
            is_xpu=_never,
            is_integrated_gpu=_never,
            is_device_capability_family=lambda family: family == 10 * major,
        ),
        moe_align_block_size=align.moe_align_block_size,
        enable_swap_ab=lambda rows, columns: major == 9 and rows < 64 and columns >= 64,
        resolve_moe_use_td=_never,
        warn_if_moe_use_td_ineffective=_never,
        set_triton_allocator=_never,
    )


@functools.cache
def deep_gemm_steps() -> SimpleNamespace:
    """The Triton kernels that vLLM runs before, between and after DeepGEMM's two GEMMs."""
    platform = mock.MagicMock(
        simple_compile_backend="eager",
        fp8_dtype=lambda: FP8,
        is_fp8_fnuz=_never,
        is_rocm=_never,
        is_arch_support_pdl=lambda: True,
    )
    utils = _load(moe_folder() / "utils.py", current_platform=platform)
    fp8_utils = _load(moe_folder().parent / "quantization/utils/fp8_utils.py", current_platform=platform)
    layout = _load(
        moe_folder() / "deep_gemm_utils.py",
        count_expert_num_tokens=utils.count_expert_num_tokens,
        get_mk_alignment_for_contiguous_layout=lambda: (128, 128),
    )
    return SimpleNamespace(
        permute=layout.deepgemm_moe_permute,
        activate=fp8_utils.silu_mul_per_token_group_quant_fp8_colmajor,
        combine=layout.deepgemm_unpermute_and_reduce,
    )


@functools.cache
def scalar_types() -> Any:
    return _load(_folder / "scalar_type.py").scalar_types


@functools.cache
def weighted_sum() -> Any:
    platform = SimpleNamespace(is_cuda=lambda: True, get_device_capability=torch.cuda.get_device_capability)
    return _load(moe_folder() / "moe_fused_mul_sum.py", current_platform=platform).moe_fused_mul_sum


def sorted_blocks(ids: Tensor, experts: int, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """The token-slot pairs by expert, in padded blocks; each block's expert; and the length in use."""
    most = ids.numel() + min(ids.numel(), experts) * (block - 1)
    order = ids.new_empty(most), ids.new_empty(-(-most // block)), ids.new_empty(1)
    ops().moe.moe_align_block_size(ids, experts, block, *order, None)
    return order


def gated(gate_up: Tensor, gate: Gate) -> Tensor:
    h, core = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2), ops().core
    if gate == GPT_OSS_GATE:
        core.swigluoai_and_mul(h, gate_up, gate.alpha, gate.limit)
    elif gate.soft_caps:
        core.situ_and_mul(h, gate_up, *gate.soft_caps)
    elif gate.limit:
        core.silu_and_mul_with_clamp(h, gate_up, gate.limit)
    else:
        core.silu_and_mul(h, gate_up)
    return h


def quantise(x: Tensor, mode: str) -> tuple[Tensor, Any]:
    """Returns the values and their scales, which are None in bf16."""
    if mode == "bf16":
        return x, None
    rows, columns = x.shape
    values = x.new_empty(rows, columns, dtype=FP8)
    scale = x.new_empty(rows, columns // SCALE_BLOCK if mode == "fp8-block" else 1, dtype=torch.float32)
    if mode == "fp8-block":
        ops().core.per_token_group_fp8_quant(
            x, values, scale, SCALE_BLOCK, 1e-10, -_FP8_MAX, _FP8_MAX, False, False, False
        )
    else:
        ops().core.dynamic_per_token_scaled_fp8_quant(values, x, scale, None)
    return values, scale


def activate(gate_up: Tensor, mode: str) -> tuple[Tensor, Any]:
    """SiLU and the product, quantised for the second GEMM."""
    rows, inter = len(gate_up), gate_up.shape[1] // 2
    if mode == "fp8-block":
        values = gate_up.new_empty(rows, inter, dtype=FP8)
        scale = gate_up.new_empty(rows, inter // SCALE_BLOCK, dtype=torch.float32)
        ops().core.silu_and_mul_per_block_quant(values, gate_up, scale, SCALE_BLOCK, None, False)
        return values, scale
    return quantise(gated(gate_up, Gate()), mode)
