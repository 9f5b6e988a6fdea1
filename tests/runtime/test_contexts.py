"""Which CUDA context a launch runs in."""

import pytest
import torch

import itfs
from itfs import reference
from itfs.reference.cases import moe_case
from tests.emulator import emulate
from tests.ops.judge import assert_close

PRIMARY, GREEN_WITH_8_SMS, ON_ANOTHER_DEVICE = 1, 1 + 8 * 256, 2


@pytest.mark.parametrize(
    ("current", "used", "blocks"),
    [(None, PRIMARY, 132), (GREEN_WITH_8_SMS, GREEN_WITH_8_SMS, 8), (ON_ANOTHER_DEVICE, PRIMARY, 132)],
)
def test_the_callers_context_is_kept_if_it_is_on_the_right_device(current, used, blocks):
    with emulate("sm_90a", runs_kernels=False) as gpu:
        gpu.cuCtxSetCurrent(current)
        gpu.launch_contexts.clear()
        try:
            itfs.asm_moe(**moe_case("bf16", tokens=2))
            gpu.cuCtxGetCurrent(afterwards := [None])
        finally:
            gpu.cuCtxSetCurrent(None)
    assert (set(gpu.launch_contexts), afterwards) == ({used}, [current])
    assert gpu.launches[0].grid[0] == blocks


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 600])
def test_a_layer_runs_in_a_green_context(tokens):
    if torch.version.hip:
        pytest.skip("green contexts are CUDA's")
    case = moe_case("fp8_block", tokens=tokens, device="cuda")
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    context.set_context()
    try:
        got = itfs.asm_moe(**case)
        torch.cuda.synchronize()
    finally:
        context.pop_context()
    assert_close(got, reference.moe(**case), reference.moe_bound(case))
