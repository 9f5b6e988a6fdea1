"""vLLM 0.36's copy of triton_kernels. Its routing starts from logits, so its time has a top-k."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from benchmarks.cells import GPT_OSS_GATE
from benchmarks.contenders import vllm_parts
from benchmarks.contenders.base import Contender, Run, copies_of
from benchmarks.data.cases import MoeCase
from benchmarks.data.operands import Operand


def _module(name: str) -> Any:
    return vllm_parts.third_party(f"triton_kernels.{name}")


def _swizzled(operand: Operand) -> tuple[Any, Any, Tensor | None]:
    """The values and the scales in its layouts for this GPU, and the bias."""
    assert operand.scale is not None
    tensor, layouts = _module("tensor"), _module("tensor_details.layout")

    def converted(wrapped: Any, layout: tuple[Any, dict]) -> Any:
        return tensor.convert_layout(wrapped, layout[0], **layout[1])

    values = tensor.wrap_torch_tensor(operand.values.mT, dtype=tensor.FP4)
    scale = tensor.wrap_torch_tensor(pad(operand.scale, (0, -operand.scale.shape[2] % 4)).mT)
    return (
        converted(values, layouts.make_default_matmul_mxfp4_w_layout(mx_axis=1)),
        converted(scale, layouts.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)),
        None if operand.bias is None else operand.bias.float(),
    )


def _moe(case: MoeCase) -> Run:
    matmul, route = _module("matmul_ogs"), _module("routing").routing
    _module("matmul_ogs_details.opt_flags").update_opt_flags_constraints({"split_k": 1})  # as vLLM on Hopper
    sizes, gate = case.cell.sizes, case.cell.gate
    copies = copies_of((_swizzled(case.weights.w1), _swizzled(case.weights.w2)), case.copies)
    logits = case.x.new_full((len(case.x), sizes.experts), -100).scatter(1, case.topk_ids.long(), case.scores)
    fused = None
    if gate == GPT_OSS_GATE:  # the only one that it has
        swiglu = matmul.FnSpecs("swiglu", _module("swiglu").swiglu_fn, ("alpha", "limit"))
        fused = matmul.FusedActivation(swiglu, (gate.alpha, gate.limit), 2)

    def gemm(rows: Tensor, weights: tuple, routing: Any, **options: Any) -> Tensor:
        values, scale, bias = weights
        precision = matmul.PrecisionConfig(weight_scale=scale)
        return matmul.matmul_ogs(rows, values, bias, routing, precision_config=precision, **options)

    def run(copy: int) -> Tensor:
        (w1, w2), (routing, gather, scatter) = copies[copy], route(logits, sizes.topk)
        h = gemm(case.x, w1, routing, gather_indx=gather, fused_activation=fused)
        h = h if fused else vllm_parts.gated(h, gate)
        return gemm(h, w2, routing, scatter_indx=scatter, gammas=routing.gate_scal)

    return run


# Its top-k takes only powers of two.
MOE = (
    Contender(
        "triton-kernels",
        _moe,
        ("mxfp4",),
        ("vllm", "hopper"),
        takes=lambda cell: cell.sizes.topk.bit_count() == 1,
    ),
)
