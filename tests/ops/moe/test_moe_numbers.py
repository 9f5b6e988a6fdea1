"""asm_moe on the routing, sizes and values that break MoE kernels."""

import pytest
import torch

import itfs
from itfs import reference
from itfs.abi import Mainloop
from itfs.modes import MODES
from itfs.reference.cases import FNUZ, FP8, Draw, moe_case
from itfs.runtime import calls
from tests.ops import exact, layouts
from tests.ops.judge import FLOAT32_NOISE, assert_close, assert_exact, assert_moe, assert_same_bits
from tests.targets import put

modes = pytest.mark.parametrize("mode", ["bf16", "fp8_block", "int8_smooth"])


def to_one_expert(tokens, topk=1):
    return {"topk_weight": torch.ones(tokens, topk), "topk_ids": torch.zeros(tokens, topk, dtype=torch.int32)}


@pytest.mark.smoke
@modes
def test_sentinel_ids_add_nothing_and_nan_stays_in_its_row(target, mode):
    case = moe_case(mode, tokens=40, experts=4, topk=3, bias=True)
    ids = case["topk_ids"] = case["topk_ids"].long()
    ids[::2, 0], ids[::3, 1], ids[::5, 2] = -1, 4, 2**32 + 1  # the last is 1 if cut to 32 bits
    ids[32:] = -1
    want = reference.moe(**case)
    case["topk_weight"][(ids < 0) | (ids >= 4)] = torch.nan
    bound = reference.moe_bound(case, want)
    case["hidden_states"][32:] = case["hidden_states"][7] = torch.nan
    got, others = itfs.asm_moe(**target.put(case)).cpu(), torch.arange(40) != 7
    assert not got[30].any() and not got[32:].any()
    assert_close(got[others], want[others], bound, mode)


@modes
def test_an_expert_that_is_chosen_twice_counts_twice(target, mode):
    case, _ = exact.moe_case(mode, tokens=20, topk=1)
    twice = {name: case[name].repeat(1, 2) for name in ("topk_ids", "topk_weight")}
    assert_exact(itfs.asm_moe(**target.put(case | twice)), 2 * reference.moe(**case), mode, FLOAT32_NOISE)


@modes
@pytest.mark.parametrize("tokens", [500, 3000])
def test_all_tokens_to_one_expert_and_none_to_the_others(target, mode, tokens):
    case = moe_case(mode, tokens=tokens, experts=16, hidden=128)
    case["topk_ids"][:] = 11
    assert_moe(itfs.asm_moe(**target.put(case)), case)


@modes
def test_ranks_under_a_mask_add_up_to_the_whole(target, mode):
    case, want = exact.moe_case(mode, tokens=30, experts=6)
    total = torch.zeros_like(want)
    for rank in range(3):
        mask = torch.arange(6) % 3 == rank
        local = [name for name in case if name in ("w1", "w2") or name.startswith("fc")]
        shard = case | {name: case[name][rank::3].contiguous() for name in local} | {"expert_mask": mask}
        total += itfs.asm_moe(**target.put(shard)).cpu()
    assert_exact(total, want, mode, 3 * FLOAT32_NOISE)


@pytest.mark.smoke
@modes
def test_a_rank_with_none_of_the_chosen_experts_gives_zeros(target, mode):
    case = moe_case(mode, experts=4, bias=True) | {"expert_mask": torch.arange(8) >= 4}
    output = layouts.dirty([16, 256], torch.bfloat16, target.device)
    assert not itfs.asm_moe(**target.put(case), output=output).any()


@pytest.mark.smoke
@pytest.mark.portable
def test_on_a_gpu_only_ones_in_the_mask_count_and_extra_ones_are_skipped(target):
    case = moe_case(tokens=8, experts=2, topk=4, hidden=64, inter=64)
    case["expert_mask"] = torch.tensor([7, 1, -1, 0, 1, 1, 2**20, 1], dtype=torch.int32)
    case["topk_ids"] = torch.arange(32).view(8, 4) % 8
    if target.device == "cpu" and not target.is_emulated:
        with pytest.raises(ValueError, match="expert_mask"):
            itfs.asm_moe(**case)
    else:
        assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.parametrize("mode", MODES)
def test_no_tokens(device, mode):
    case = put(moe_case(mode, tokens=0, experts=2, hidden=64, inter=64), device)
    workspace = torch.empty(itfs.moe_workspace_size(**case), dtype=torch.uint8, device=device)
    mask = torch.tensor([0, 1, 1], device=device)
    for got in (itfs.asm_moe(**case), itfs.asm_moe(**case, workspace=workspace, expert_mask=mask)):
        assert (got.shape, got.device) == ((0, 64), device)


AWKWARD = [  # experts, topk, hidden, inter
    (1, 1, 2880, 64),
    (60, 6, 144, 96),
    (3, 10, 2880, 176),
    (384, 10, 64, 192),
    (896, 16, 48, 16),
    (1024, 32, 16, 16),
    (2, 1, 208, 352),
    (2, 2, 272, 1600),
]


@pytest.mark.parametrize("mode", ["bf16", "fp8_block", "int8"])
@pytest.mark.parametrize(("experts", "topk", "hidden", "inter"), AWKWARD)
def test_awkward_sizes(target, mode, experts, topk, hidden, inter):
    case, want = exact.moe_case(mode, tokens=9, experts=experts, topk=topk, hidden=hidden, inter=inter)
    assert_exact(itfs.asm_moe(**target.put(case)), want, case, FLOAT32_NOISE)


@pytest.mark.smoke
@pytest.mark.parametrize("mode", ["fp16", "fp8", "int4"])
def test_the_smallest_and_the_largest_sizes(target, mode):
    least = MODES[mode].multiple
    for hidden, inter in ((least, least), (65536, least), (least, 65536)):
        case, want = exact.moe_case(mode, tokens=3, experts=1, topk=1, hidden=hidden, inter=inter)
        assert_exact(itfs.asm_moe(**target.put(case)), want, case, FLOAT32_NOISE)


@modes
def test_dirty_scratch_gives_the_same_bits(target, mode):
    case = target.put(moe_case(mode, tokens=70, hidden=272, inter=176))
    case["topk_ids"][::3] = -1
    workspace = torch.zeros(-(-itfs.moe_workspace_size(**case) // 4), device=target.device)
    want = itfs.asm_moe(**case, workspace=workspace, output=torch.zeros_like(case["hidden_states"]))
    workspace.view(torch.uint8).fill_(0xFF)
    output = layouts.dirty(want.shape, want.dtype, target.device)
    assert_same_bits(itfs.asm_moe(**case, workspace=workspace, output=output), want)
    assert_same_bits(itfs.asm_moe(**case, workspace=workspace), want, "what the last call left")


def every_finite_byte(dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    return values.nan_to_num(nan=1.0)


@pytest.mark.portable
@pytest.mark.parametrize("dtype", [FP8, FNUZ], ids=["fn", "fnuz"])
def test_every_fp8_byte_of_the_weights_means_what_torch_says(target, dtype):
    values, one_hot = every_finite_byte(dtype).view(16, 16), torch.eye(16)
    case = {"hidden_states": one_hot.bfloat16(), "activation": "relu2", **to_one_expert(16)}
    case |= {"fc1_scale": torch.ones(1), "fc2_scale": torch.ones(1)}
    in_w2 = case | {"w1": one_hot[None].to(dtype), "w2": values[None].to(dtype)}
    assert_exact(itfs.asm_moe(**target.put(in_w2)), values.T.double(), "w2")

    # Token t meets byte t in the only unit whose gate is open.
    w1, w2 = torch.zeros(1, 32, 256), torch.zeros(1, 256, 16)
    w1[0, 0], w1[0, 16], w2[0, :, 0] = 1, values.flatten(), 1
    in_w1 = case | {"w1": w1.to(dtype), "w2": w2.to(dtype), "hidden_states": torch.eye(256).bfloat16()}
    got = itfs.asm_moe(**target.put(in_w1 | to_one_expert(256)))
    assert_exact(got, values.view(256, 1).expand(256, 256).double(), "w1")


@pytest.mark.parametrize(("dtype", "byte"), [(FP8, 0x7F), (FNUZ, 0x80)], ids=["fn", "fnuz"])
def test_a_nan_byte_in_the_weights_gives_nan(target, dtype, byte):
    case = moe_case("fp8" if dtype == FP8 else "fp8fnuz", experts=1, topk=1)
    case["w2"].view(torch.uint8)[0, 5, 9] = byte
    got = itfs.asm_moe(**target.put(case)).cpu()
    assert torch.equal(got.isnan(), (torch.arange(256) == 5).expand(16, 256))


@pytest.mark.parametrize("mode", ["fp8", "fp8_block", "int8", "int4", "fp8_block_input"])
def test_zero_rows_blocks_and_scales_make_no_nan(target, mode):
    case = moe_case(mode, inter=256)
    x = case["hidden_states"].view(torch.uint8)
    x[3], x[5, : x.shape[1] // 2] = 0, 0
    case["fc1_scale"][:, : case["fc1_scale"].shape[1] // 4] = 0  # the first block of h
    case["fc2_scale"][1] = 0
    if "a8_scale" in case:
        case["a8_scale"][3] = case["a8_scale"][5, 0] = 0
    assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.portable
def test_block_scales_may_be_zero_negative_or_far_apart_along_a_row(target):
    case = moe_case("fp8_block", tokens=4, experts=1, topk=1, hidden=768, inter=384, gated=False)
    case["fc1_scale"] *= torch.tensor([0, 2.0**-10, -(2.0**10), 1e-30, 1, 0])
    case["hidden_states"] *= torch.tensor([1, 2.0**10, 2.0**-10, 1, 1, 1]).repeat_interleave(128)
    case["fc2_scale"] *= torch.tensor([[1, 0, -1], [2.0**-40, 2.0**-41, 0]]).repeat(3, 1)
    case["fc2_scale"][0, 4], case["fc2_scale"][0, 5, 1] = 0, torch.nan
    got, want = itfs.asm_moe(**target.put(case), a16=True).cpu(), reference.moe(**case)
    for columns in (slice(0, 128), slice(128, 256)):
        assert_close(got[:, columns], want[:, columns], reference.BOUND_16_BIT)
    assert not got[:, 512:640].any() and got[:, 640:].isnan().all()


@pytest.mark.parametrize("mode", ["bf16", "fp16", "fp8", "fp8_block", "int8", "int4"])
def test_inputs_near_600_beside_inputs_near_a_hundredth(target, mode):
    case = moe_case(mode, tokens=32, hidden=1024, inter=512, experts=2)
    case["hidden_states"] *= 0.01
    if mode == "fp16":
        case["hidden_states"] *= 8  # or h would be among fp16's subnormals
    case["hidden_states"][::4, 100] = 600
    assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.parametrize(("x", "w2", "topk"), [(16, 8, 1), (16, 3, 2)], ids=["slot", "sum"])
def test_fp16_saturates(target, x, w2, topk):
    signs = torch.tensor([1.0, -1.0]).repeat(32)
    case = {
        "hidden_states": torch.full((4, 64), x).half(),
        "w1": torch.eye(64).half()[None],
        "w2": (w2 * signs[:, None]).expand(1, 64, 64).half().contiguous(),
        **to_one_expert(4, topk),
    }
    got = itfs.asm_moe(**target.put(case), activation="relu2")
    assert_exact(got, 65504 * signs.expand(4, 64).double())


def test_fp16_slots_that_overflow_and_cancel_give_the_right_sum_or_nan(target):
    case = {
        "hidden_states": torch.full((4, 64), 16).half(),
        "w1": torch.eye(64).half().repeat(2, 1, 1),
        "w2": torch.stack([torch.full((64, 64), 6), torch.full((64, 64), -3)]).half(),
        "topk_weight": torch.ones(4, 2),
        "topk_ids": torch.tensor([[0, 1]] * 4),
    }
    got = itfs.asm_moe(**target.put(case), activation="relu2").cpu()
    assert ((got == 98304 - 49152) | got.isnan()).all()


@pytest.mark.parametrize("mode", ["fp8_static", "int8_static"])
def test_a_fixed_scale_saturates(target, mode):
    case = moe_case(mode)
    case["hidden_states"] *= 16
    assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.parametrize("scales", ["channel", "block"])
@pytest.mark.parametrize(("hidden", "inter"), [(16384, 128), (128, 16384)])
def test_a_long_sum_of_positive_terms_keeps_its_precision(target, scales, hidden, inter):
    """FP8 tensor cores truncate their sums. x and h are constant here, so nothing else loses a bit."""
    draw, block = Draw("cpu", seed=0), (128, 128) if scales == "block" else None
    w1 = (draw.uniform(0, 4, 1, 1, hidden) / hidden).expand(1, inter, hidden)
    case = {"hidden_states": torch.ones(70, hidden).bfloat16(), **to_one_expert(70)}
    case["w1"], case["fc1_scale"] = itfs.quantize(w1, FP8, block)
    case["w2"], case["fc2_scale"] = itfs.quantize(draw.uniform(0, 1, 1, hidden, inter), FP8, block)
    assert_close(itfs.asm_moe(**target.put(case)), reference.moe(**case), reference.BOUND_16_BIT)


@modes
def test_a_call_repeats_bit_for_bit(target, mode):
    case = target.put(moe_case(mode, tokens=200, experts=5, topk=4, hidden=512))
    want = itfs.asm_moe(**case)
    assert_same_bits(torch.stack([itfs.asm_moe(**case) for _ in range(100)]), want.expand(100, -1, -1))


@pytest.fixture
def free_memory_afterwards():
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.usefixtures("free_memory_afterwards")
def test_offsets_past_32_bits_in_the_activations():
    period = 251
    for mode in ("bf16", "fp8_block"):
        base = moe_case(mode, tokens=period, topk=8, hidden=7168, inter=128, device="cuda")
        want = reference.moe(**base)
        for tokens in (37_449, 37_450, 75_000):
            rows = torch.arange(tokens, device="cuda") % period
            case = base | {name: base[name][rows] for name in ("hidden_states", "topk_weight", "topk_ids")}
            for mainloop in (Mainloop.AUTO, Mainloop.STAGED):
                with calls.forced(mainloop):
                    got = itfs.asm_moe(**case)
                errors = [
                    reference.row_errors(part, want[index])
                    for part, index in zip(got.split(8192), rows.split(8192), strict=True)
                ]
                wrong = (torch.cat(errors) > reference.moe_bound(base)).nonzero().flatten().tolist()
                assert not wrong, f"{mode}, {tokens} tokens, {mainloop.name}: rows {wrong[0]} to {wrong[-1]}"
            torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.large
@pytest.mark.usefixtures("free_memory_afterwards")
def test_offsets_past_32_bits_in_the_weights():
    small = moe_case("fp8_block", tokens=300, experts=2, hidden=7168, inter=2048, device="cuda")
    want, case = reference.moe(**small), small | {"topk_ids": small["topk_ids"] * 255}
    for name in ("w1", "w2", "fc1_scale", "fc2_scale"):
        case[name] = layouts.dirty([256, *small[name].shape[1:]], small[name].dtype, "cuda")
        case[name][0], case[name][255] = small[name]
    for mainloop in (Mainloop.AUTO, Mainloop.STREAM, Mainloop.STAGED):
        with calls.forced(mainloop):
            assert_close(itfs.asm_moe(**case), want, reference.moe_bound(small), mainloop.name)
    if torch.cuda.get_device_capability() == (9, 0) and not torch.version.hip:
        with calls.forced(Mainloop.TILE):
            assert_close(itfs.asm_moe(**case), want, reference.moe_bound(small), "TILE")
