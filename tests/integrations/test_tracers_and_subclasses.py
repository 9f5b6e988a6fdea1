"""Eager calls go around torch's dispatcher, which must never make a tracer or autograd miss them."""

import copy
import re
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed import _functional_collectives as collectives
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

import itfs
from itfs.ops.sorting.checks import BUFFERS
from itfs.reference import cases


def sorted_weights(**case):
    """One expert and a block of one leave no padding, whose entries would mean nothing."""
    return itfs.moe_sorting(**case, num_experts=1, block_size=1)[1]


def sorting_case(seed):
    return {
        "topk_ids": torch.zeros(5, 1).int(),
        "topk_weight": cases.Draw("cpu", seed).normal(5, 1),
        "expert_mask": torch.ones(1).int(),
    }


def moe_case(seed):
    return cases.moe_case("int8_static", bias=True, seed=seed) | {"expert_mask": torch.ones(8).int()}


def layer_of(case):
    return itfs.MoE(case["w1"], case["w2"], routed_scale=2.5)


def layer_case(seed):
    case = cases.moe_case("nvfp4", seed=seed)
    routing = {name: case[name] for name in ("topk_weight", "topk_ids")}
    return {"x": case["hidden_states"], **routing, **dict(layer_of(case).named_buffers())}


def with_buffers(layer, x, topk_weight, topk_ids, **buffers):
    twin = copy.copy(layer)  # as functional_call does, which torch.jit.trace refuses
    twin._buffers = buffers
    return twin(x, topk_weight, topk_ids)


def router_weights(logits, padding):
    return itfs.Router(3, scores="sigmoid", groups=2)(logits, padding=padding)[0]


def router_case(seed):
    return {"logits": cases.Draw("cpu", seed).normal(5, 8), "padding": torch.arange(5) == 4}


OPERATIONS = {
    "Router": (router_weights, router_case),
    "MoE": (partial(with_buffers, layer_of(cases.moe_case("nvfp4"))), layer_case),
    "asm_moe": (itfs.asm_moe, moe_case),
    "asm_moe, 8-bit input": (itfs.asm_moe, partial(cases.moe_case, "fp8_input")),
    "moe_sorting": (sorted_weights, sorting_case),
    "fp8_gemm": (itfs.fp8_gemm, cases.gemm_case),
    "fp8_grouped_gemm": (itfs.fp8_grouped_gemm, partial(cases.gemm_case, "contiguous", m=128, groups=2)),
    "mm_fp8": (itfs.mm_fp8, cases.mm_case),
}


class Operation(torch.nn.Module):
    """An operation as a function of its tensors alone. It has been called, so the call is remembered."""

    def __init__(self, function, make_case):
        super().__init__()
        self.function, self.make_case = function, make_case
        named, self.tree = pytree.tree_flatten_with_path(make_case(seed=0))
        self.leaves = [leaf for _, leaf in named]
        self.names = [path[0].key + pytree.keystr(path[1:]) for path, leaf in named if torch.is_tensor(leaf)]
        self.want = self(*self.tensors(0))

    def tensors(self, seed):
        return tuple(filter(torch.is_tensor, pytree.tree_leaves(self.make_case(seed=seed))))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return self.function(**pytree.tree_unflatten(leaves, self.tree))

    def with_each(self, change):
        """Each argument's name, and the call with that argument changed."""
        tensors = self.tensors(0)
        for place, name in enumerate(self.names):
            yield name, partial(self, *tensors[:place], change(tensors[place]), *tensors[place + 1 :])


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return Operation(*OPERATIONS[request.param])


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


TRACERS = {
    "make_fx": lambda module, tensors: make_fx(module)(*tensors),
    "make_fx before dispatch": lambda module, tensors: make_fx(module, pre_dispatch=True)(*tensors),
    "make_fx with symbols": lambda module, tensors: make_fx(module, tracing_mode="symbolic")(*tensors),
    "export": lambda module, tensors: torch.export.export(module, tensors).module(),
    "jit": lambda module, tensors: torch.jit.trace(module, tensors, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*:DeprecationWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_computes_from_its_inputs(operation, tracer):
    graph, others = TRACERS[tracer](operation, operation.tensors(0)), operation.tensors(1)
    got = graph(*others)
    assert torch.equal(got, operation(*others)) and not torch.equal(got, operation.want)


def test_a_mode_that_only_observes_changes_nothing(operation):
    tensors = operation.tensors(0)
    with FlopCounterMode(display=False):
        got = operation(*tensors)
    assert torch.equal(got, operation.want)


def test_fake_tensors_give_a_fake_result_outside_their_mode_too(operation):
    got = operation(*map(FakeTensorMode().from_tensor, operation.tensors(0)))
    assert (got.shape, got.dtype, got.fake_device.type) == (operation.want.shape, operation.want.dtype, "cpu")


class Tagged(torch.nn.Parameter):
    """Servers keep their weights in subclasses like this."""


@pytest.mark.parametrize("wrap", [partial(Tagged, requires_grad=False), collectives.AsyncCollectiveTensor])
def test_a_subclass_gives_the_same_bits(operation, wrap):
    for name, call in operation.with_each(wrap):
        assert torch.equal(call(), operation.want), name


def test_a_pending_collective_is_waited_for(group):
    case = cases.moe_case()
    pending = collectives.all_reduce(case["hidden_states"], "sum", group)
    assert not pending.completed
    assert torch.equal(itfs.asm_moe(**case | {"hidden_states": pending}), itfs.asm_moe(**case))
    assert pending.completed


def test_a_dtensor_is_refused_with_the_way_out(group):
    from torch.distributed.tensor import DeviceMesh, DTensor

    case = cases.moe_case()
    w2 = DTensor.from_local(case["w2"], DeviceMesh.from_group(group, "cpu"))
    with pytest.raises(ValueError, match=r"w2 must have memory .* w2\.to_local\(\)"):
        itfs.asm_moe(**case | {"w2": w2})


def test_a_tensor_inside_vmap_is_refused():
    case = cases.moe_case()
    x = case.pop("hidden_states")
    with pytest.raises(ValueError, match=r"hidden_states must have memory of its own.*vmap"):
        torch.vmap(lambda x: itfs.asm_moe(x, **case))(x[None])


def freed(tensor, offset=0):
    """As an offloader leaves it. With an offset, it is a view of a flat buffer."""
    copy = tensor.new_empty(offset + tensor.numel())[offset:].view(tensor.shape)
    copy.untyped_storage().resize_(0)
    return copy


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [(freed, "freed"), (partial(freed, offset=64), "freed"), (lambda t: TwoTensor(t, t), "wraps others")],
)
def test_a_tensor_without_memory_is_refused_after_a_good_call(operation, spoil, cause):
    for name, call in operation.with_each(spoil):
        with pytest.raises(ValueError, match=f"^{re.escape(name)} must have memory of its own.*{cause}"):
            call()


def test_a_negated_view_is_refused():
    case = cases.mm_case()
    itfs.mm_fp8(**case)
    with pytest.raises(ValueError, match=r"alpha\.resolve_neg"):
        itfs.mm_fp8(**case | {"alpha": torch._neg_view(case["alpha"])})


def calls_with_buffers():
    case = cases.moe_case()
    buffers = {name: torch.empty(300, dtype=dtype) for name, dtype in BUFFERS.items()}
    buffers["workspace"] = torch.empty(itfs.moe_workspace_size(**case), dtype=torch.uint8)
    yield itfs.asm_moe, case, buffers | {"output": torch.empty_like(case["hidden_states"])}
    for name in ("fp8_gemm", "fp8_grouped_gemm", "mm_fp8"):
        function, make_case = OPERATIONS[name]
        yield function, make_case(), {"out": function(**make_case())}


def test_each_call_raises_the_version_of_what_it_writes_and_of_nothing_else():
    for function, case, buffers in calls_with_buffers():
        inputs = list(filter(torch.is_tensor, pytree.tree_leaves(case)))
        for _ in range(2):
            before = [tensor._version for tensor in (*buffers.values(), *inputs)]
            function(**case, **buffers)
            raised = [t._version > v for t, v in zip((*buffers.values(), *inputs), before, strict=True)]
            assert raised == [True] * len(buffers) + [False] * len(inputs)


def test_a_buffer_without_memory_is_refused_after_a_good_call():
    for function, case, buffers in calls_with_buffers():
        function(**case, **buffers)
        for name, buffer in buffers.items():
            with pytest.raises(ValueError, match=f"^{name} must have memory"):
                function(**case, **buffers | {name: freed(buffer)})


def test_inference_tensors_have_no_version_and_are_written_all_the_same():
    with torch.inference_mode():
        case = cases.moe_case()
        want = itfs.asm_moe(**case)
        assert torch.equal(itfs.asm_moe(**case, output=case["hidden_states"]), want)
