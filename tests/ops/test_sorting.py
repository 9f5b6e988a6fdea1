"""moe_sorting, and asm_moe's sorted_* buffers, against AITER's format written out in Python."""

import pytest
import torch

import itfs
from itfs.ops.sorting.checks import BUFFERS
from itfs.reference.cases import Draw, moe_case
from tests.ops import layouts
from tests.ops.judge import assert_moe
from tests.targets import put


def assert_sorted(got, topk_ids, topk_weight, num_experts, block_size=32, expert_mask=None):
    tokens, topk = topk_ids.shape
    local = range(num_experts) if expert_mask is None else expert_mask.nonzero().flatten().tolist()
    runs = {expert: [] for expert in local}
    for token, (ids, weights) in enumerate(zip(topk_ids.tolist(), topk_weight.tolist(), strict=True)):
        for slot, (expert, weight) in enumerate(zip(ids, weights, strict=True)):
            runs.get(expert, []).append((slot << 24 | token, weight))
    entries, blocks = [], []
    for index, run in enumerate(runs.values()):
        run += [(topk << 24 | tokens, 0.0)] * (-len(run) % block_size)
        entries += run
        blocks += [index] * (len(run) // block_size)
    token_ids, weights, expert_ids, counts = (tensor.tolist() for tensor in got)
    assert counts == [len(entries), tokens][: len(counts)]
    assert expert_ids[: len(blocks)] == blocks
    assert list(zip(token_ids, weights, strict=True))[: len(entries)] == entries


@pytest.mark.smoke
@pytest.mark.portable
@pytest.mark.parametrize(
    ("tokens", "topk", "experts", "block_size"),
    [(0, 2, 4, 32), (1, 1, 1, 32), (11, 6, 1, 32), (37, 3, 5, 16), (150, 8, 60, 1), (40, 32, 300, 128)],
)
@pytest.mark.parametrize("masked", [False, True])
def test_sorting(target, tokens, topk, experts, block_size, masked):
    draw = Draw("cpu", seed=tokens)
    case = {"num_experts": experts, "block_size": block_size}
    case["topk_ids"] = draw.integers(-1, experts, tokens, topk).to(torch.int64 if masked else torch.int32)
    case["topk_weight"] = draw.normal(tokens, topk).to(torch.bfloat16 if masked else torch.float32)
    case["expert_mask"] = torch.arange(experts) % 3 != 1 if masked else None
    on_device = target.put(case)
    if masked:
        on_device |= {name: layouts.padded(on_device[name]) for name in ("topk_ids", "topk_weight")}
    assert_sorted(itfs.moe_sorting(**on_device), **case)


def test_many_tokens_and_aiters_lengths(device):
    draw = Draw("cpu", seed=0)
    case = {"topk_ids": draw.integers(0, 255, 5000, 8), "topk_weight": draw.normal(5000, 8)}
    got = itfs.moe_sorting(**put(case, device), num_experts=256)
    length = 5000 * 8 + 256 * 32 - 8
    assert [len(tensor) for tensor in got] == [length, length, -(-length // 32), 2]
    assert [tensor.dtype for tensor in got] == list(BUFFERS.values())
    assert_sorted(got, **case, num_experts=256)


def test_the_padding_fits_when_there_are_fewer_experts_than_slots(device):
    case = {"topk_ids": torch.zeros(11, 6, dtype=torch.int32), "topk_weight": torch.ones(11, 6)}
    assert_sorted(itfs.moe_sorting(**put(case, device), num_experts=1), **case, num_experts=1)


@pytest.mark.parametrize("counts", [1, 2])
@pytest.mark.parametrize("mask", [None, torch.arange(8) % 2 == 0], ids=["whole", "masked"])
def test_asm_moe_fills_the_callers_buffers(device, counts, mask):
    case, experts = moe_case(experts=4, tokens=50) | {"expert_mask": mask}, 4 if mask is None else 8
    length = 50 * 2 + experts * 32 - 2
    lengths = (length, length, -(-length // 32), counts)
    guarded = [layouts.dirty([n + 8], t, device) for n, t in zip(lengths, BUFFERS.values(), strict=True)]
    buffers = dict(zip(BUFFERS, (buffer[:-8] for buffer in guarded), strict=True))
    assert_moe(itfs.asm_moe(**put(case, device), **buffers), case)
    assert_sorted(buffers.values(), case["topk_ids"], case["topk_weight"], experts, expert_mask=mask)
    assert all((buffer[-8:].view(torch.int32) == -1).all() for buffer in guarded)


def test_one_buffer_may_be_given_alone(device):
    case, counts = put(moe_case(experts=1, topk=1), device), torch.zeros(2, dtype=torch.int32, device=device)
    itfs.asm_moe(**case, num_valid_ids=counts)
    assert counts.tolist() == [32, 16]
