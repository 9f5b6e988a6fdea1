"""Values that only a C caller can pass, since Python refuses or drops them first."""

import copy
import dataclasses
import struct

import pytest
import torch

import itfs
from itfs import abi
from itfs.reference import cases
from itfs.runtime import calls, memo
from tests.ops.judge import assert_moe, assert_same_bits


@pytest.fixture(autouse=True)
def forget_changed_calls():
    yield
    memo.clear()


def change_field(monkeypatch, declared, name, change):
    """Changes a field of the struct as it enters the library. Gives the list of structs that were changed."""
    prepare, offset, changed = calls.prepare, declared.offset_of(name), []
    code = {"float": "f", "int32_t": "i"}.get({n: ctype for ctype, n in declared.layout}[name], "q")

    def prepare_changed(*arguments, **sizes):
        call = prepare(*arguments, **sizes)

        def launch(whole):
            changed.append(packed := bytearray(whole))
            struct.pack_into(code, packed, offset, change(*struct.unpack_from(code, packed, offset)))
            return call.library.launch(bytes(packed))

        library = copy.copy(call.library)
        library.launch = launch
        return dataclasses.replace(call, library=library)

    monkeypatch.setattr(calls, "prepare", prepare_changed)
    memo.clear()
    return changed


def test_a8_scale_means_nothing_beside_16_bit_input(target, monkeypatch):
    case, scale = cases.moe_case("fp8", device=target.device), torch.full((64,), 3.0, device=target.device)
    want = itfs.asm_moe(**case)
    changed = change_field(monkeypatch, abi.MOE, "a8_scale", lambda _: scale.data_ptr())
    assert_same_bits(itfs.asm_moe(**case), want)
    assert changed


@pytest.mark.portable
def test_one_routed_expert_needs_no_ids_beside_a_shared_one(target, monkeypatch):
    case, shared = (cases.moe_case(tokens=3, experts=1, topk=1, hidden=64, inter=64, seed=n) for n in (0, 1))
    case["shared"] = shared["w1"], shared["w2"]
    on_device = target.put(case)
    layer = itfs.MoE(on_device["w1"], on_device["w2"], shared=on_device["shared"])
    changed = change_field(monkeypatch, abi.MOE, "topk_ids", lambda _: 0)
    assert_moe(layer(*(on_device[name] for name in ("hidden_states", "topk_weight", "topk_ids"))), case)
    assert changed


@pytest.mark.parametrize("name", [field.name for field in abi.SORTING.addresses if field.name != "stream"])
def test_sorting_refuses_a_misaligned_array_by_name(name, monkeypatch):
    ids, mask = torch.zeros(4, 2, dtype=torch.int32), torch.ones(8, dtype=torch.int32)
    change_field(monkeypatch, abi.SORTING, name, lambda address: address + 1)
    with pytest.raises(ValueError, match=f"{name} must be aligned"):
        itfs.moe_sorting(ids, torch.ones(4, 2), 8, expert_mask=mask)


@pytest.mark.parametrize(
    ("mode", "name", "value"),
    [
        ("bf16", "w1_row_bytes", 520),
        ("bf16", "w2_row_bytes", 16),
        ("bf16", "w1_expert_bytes", -16),
        ("bf16", "routed_scale", float("nan")),
        ("bf16", "gate_limit", -1),
        ("bf16", "up_offset", float("inf")),
        ("bf16", "interleaved", 2),
        ("bf16", "counts", 256),
        ("bf16", "expert_map", 256),
        ("bf16", "padding", 256),
        ("bf16", "shared_w1", 256),
        ("bf16", "shared_weight", 256),
        ("bf16", "addend", 258),
        ("bf16", "topk_ids", 0),
        ("fp8", "shared_fc1_scale", 256),
        ("fp8", "fc1_zero_point", 256),
        ("mxfp4", "fc2_global_scale", 256),
        ("mxfp4", "fc1_scale_dtype", abi.Dtype.FP32),
        ("nvfp4", "fc1_global_scale", 258),
        ("uint4", "fc2_block_columns", 128),
    ],
)
def test_the_library_refuses_a_wrong_field_by_name(mode, name, value, monkeypatch):
    case = cases.moe_case(mode, inter=96)
    change_field(monkeypatch, abi.MOE, name, lambda _: value)
    with pytest.raises(ValueError, match=name):
        itfs.asm_moe(**case)


@pytest.mark.parametrize("declared", [abi.MOE, abi.ROUTER], ids=lambda declared: declared.name)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", 257),
        ("logits_dtype", abi.Dtype.INT32),
        ("logits_stride", -8),
        ("topk", 9),
        ("router_scores", 3),
        ("router_groups", 0),
        ("router_groups", 3),
        ("router_top_groups", 2),
        ("router_group_top", 9),
        ("router_scale", 0),
    ],
)
def test_the_libraries_refuse_a_wrong_field_of_a_router_by_name(declared, name, value, monkeypatch):
    case, router, logits = cases.moe_case(), itfs.Router(2), torch.zeros(16, 8)
    layer = itfs.MoE(case["w1"], case["w2"], router=router)
    change_field(monkeypatch, declared, name, lambda _: value)
    with pytest.raises(ValueError, match=f"^{name} "):
        router(logits) if declared is abi.ROUTER else layer(case["hidden_states"], logits=logits)
