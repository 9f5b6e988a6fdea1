"""Every model's gate, against its formula written out on its own."""

import pytest
import torch
from torch.nn.functional import gelu, silu

import itfs
from itfs import Gate, reference
from itfs.reference.cases import moe_case
from tests.ops import exact
from tests.ops.judge import assert_exact, assert_moe, assert_same_bits

GATES = {
    "deepseek_v4": (Gate(limit=10), lambda g, u: silu(g.clamp(max=10)) * u.clamp(-10, 10)),
    "step3p7": (Gate(limit=2, limit_after=True), lambda g, u: silu(g).clamp(max=2) * u.clamp(-2, 2)),
    "gpt_oss": (
        Gate(limit=7, alpha=1.702, up_offset=1),
        lambda g, u: g.clamp(max=7) * (1.702 * g.clamp(max=7)).sigmoid() * (u.clamp(-7, 7) + 1),
    ),
    "kimi_k3": (
        Gate(soft_caps=(4, 25)),
        lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    ),
    "one_cap": (Gate(soft_caps=(4, None)), lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * u),
    "gelu": (
        Gate("gelu", limit=3, up_offset=-0.5),
        lambda g, u: gelu(g.clamp(max=3)) * (u.clamp(-3, 3) - 0.5),
    ),
}


def passing_through(g, u, gate):
    """A layer whose first 32 outputs are h of these rows."""
    x, identity = torch.cat([g, u], 1).half(), torch.eye(64).half()[None]
    case = {"hidden_states": x, "w1": identity, "w2": identity[..., :32].contiguous(), "activation": gate}
    return case | {
        "topk_weight": torch.ones(len(x), 1),
        "topk_ids": torch.zeros(len(x), 1, dtype=torch.int32),
    }


@pytest.mark.parametrize("model", GATES)
def test_a_gate_follows_its_formula(target, model):
    gate, formula = GATES[model]
    sizes = torch.logspace(-3, 2, 16)
    g, u = torch.meshgrid(torch.linspace(-6, 14, 41), torch.cat([sizes, -sizes]), indexing="ij")
    case = passing_through(g, u, gate)
    want = formula(*case["hidden_states"].double().chunk(2, dim=1))
    torch.testing.assert_close(reference.moe(**case)[:, :32], want)
    got = itfs.asm_moe(**target.put(case)).cpu().double()
    torch.testing.assert_close(got[:, :32], want, rtol=3e-3, atol=1e-4)


@pytest.mark.parametrize("model", GATES)
def test_no_limit_or_cap_hides_a_nan(target, model):
    for place in (3, 128 + 3):  # in the gate, and in up
        case = moe_case(tokens=2, experts=1, topk=1, bias=True, activation=GATES[model][0])
        case["w1_bias"][0, place] = torch.nan
        assert itfs.asm_moe(**target.put(case)).isnan().all()


@pytest.mark.parametrize("model", GATES)
@pytest.mark.parametrize("mode", ["fp8_block", "int8", "mxfp4"])
def test_a_gate_on_quantised_weights(target, model, mode):
    case = moe_case(mode, tokens=70, experts=2, activation=GATES[model][0])
    case["hidden_states"] *= 6
    assert_moe(itfs.asm_moe(**target.put(case)), case)


@pytest.mark.parametrize("mode", ["bf16", "fp8_a16", "mxfp4", "uint4_zero"])
@pytest.mark.parametrize("after", [False, True])
def test_limits_and_the_offset_are_exact(target, mode, after):
    case, _ = exact.moe_case(mode, tokens=13, topk=1)
    case["activation"] = Gate("relu2", limit=0.5, limit_after=after, up_offset=1)
    assert_exact(itfs.asm_moe(**target.put(case)), reference.moe(**case), case)


def test_a_plain_gate_is_its_activation():
    case = moe_case(activation="gelu_tanh")
    assert_same_bits(itfs.asm_moe(**case | {"activation": Gate("GeluTanh")}), itfs.asm_moe(**case))
    assert Gate("SILU", soft_caps=[4, 25]) == Gate(soft_caps=(4.0, 25.0))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("activation", {"activation": "swiglu"}),
        ("limit", {"limit": 0}),
        ("limit", {"limit": float("nan")}),
        ("limit", {"limit": torch.tensor(7.0)}),
        ("limit_after", {"limit_after": True}),
        ("alpha", {"alpha": 0}),
        ("alpha", {"activation": "gelu", "alpha": 1.702}),
        ("up_offset", {"up_offset": 1e300}),
        ("soft_caps", {"soft_caps": 4}),
        ("soft_caps", {"soft_caps": (4, -1)}),
        ("soft_caps", {"activation": "relu2", "soft_caps": (4, 25)}),
    ],
)
def test_a_wrong_number_is_named(name, options):
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        Gate(**options)


def test_an_ungated_layer_refuses_a_gates_numbers():
    with pytest.raises(ValueError, match="activation must be a plain one"):
        itfs.asm_moe(**moe_case(gated=False, activation=Gate(limit=7)))
