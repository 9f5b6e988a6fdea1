"""Addresses that only a C caller can pass, since Python refuses or drops them first."""

import pytest
import torch

import itfs
from itfs import abi
from itfs.reference import cases
from itfs.runtime import calls
from tests.ops.judge import assert_same_bits


def change_address(monkeypatch, struct, name, change):
    launch, packer = calls.Call.launch, struct.address_packer
    place = 1 + [field.name for field in struct.addresses].index(name)

    def launch_changed(call, addresses):
        values = list(packer.unpack(addresses))
        values[place] = change(values[place])
        launch(call, packer.pack(*values))

    monkeypatch.setattr(calls.Call, "launch", launch_changed)


def test_a8_scale_means_nothing_beside_16_bit_input(target, monkeypatch):
    case, scale = cases.moe_case("fp8", device=target.device), torch.full((64,), 3.0, device=target.device)
    want = itfs.asm_moe(**case)
    change_address(monkeypatch, abi.MOE, "a8_scale", lambda _: scale.data_ptr())
    assert_same_bits(itfs.asm_moe(**case), want)


@pytest.mark.parametrize("name", [field.name for field in abi.SORTING.addresses if field.name != "stream"])
def test_sorting_refuses_a_misaligned_array_by_name(name, monkeypatch):
    ids, mask = torch.zeros(4, 2, dtype=torch.int32), torch.ones(8, dtype=torch.int32)
    change_address(monkeypatch, abi.SORTING, name, lambda address: address + 1)
    with pytest.raises(ValueError, match=f"{name} must be aligned"):
        itfs.moe_sorting(ids, torch.ones(4, 2), 8, expert_mask=mask)
