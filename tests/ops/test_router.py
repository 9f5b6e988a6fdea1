"""itfs.Router against the float64 reference, which test_transformers_routers.py holds to real models'."""

import pytest
import torch

from itfs import Router, reference
from itfs.reference.cases import Draw
from tests.ops import layouts
from tests.targets import Target

INF, NAN = torch.inf, torch.nan
SCORES = ("softmax", "sigmoid", "sqrt_softplus")
TARGETS = [
    pytest.param(Target("cpu"), id="cpu"),
    pytest.param(Target("cuda"), id="gpu", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", "compute_80"), id="compute_80", marks=[pytest.mark.gpu, pytest.mark.ptx]),
    *(pytest.param(Target("cpu", arch), id=arch, marks=pytest.mark.emulated) for arch in ("gfx942", "sm_80")),
]
everywhere = pytest.mark.parametrize("target", TARGETS, indirect=True)


def routed(target, router, logits, **options):
    weights, ids = target.put(router)(target.put(logits), **target.put(options))
    assert (weights.dtype, ids.dtype) == (torch.float32, torch.int32)
    return weights.cpu(), ids.cpu()


def assert_routes(target, router, logits):
    (weights, ids), (want_weights, want_ids) = routed(target, router, logits), reference.route(router, logits)
    assert ids.tolist() == want_ids.tolist()
    torch.testing.assert_close(weights.double(), want_weights, rtol=1e-5, atol=1e-30, equal_nan=True)


@everywhere
@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize(
    ("experts", "topk", "groups", "top_groups", "group_top"),
    [
        (1, 1, 1, 1, 1),
        (8, 8, 1, 1, 1),
        (60, 4, 1, 1, 1),
        (160, 6, 8, 3, 1),
        (256, 8, 8, 4, 2),
        (231, 32, 7, 2, 5),
        (130, 6, 65, 3, 2),
        (4096, 16, 2, 1, 40),
    ],
)
@pytest.mark.smoke
def test_it_chooses_and_weights_as_the_reference(
    target, scores, experts, topk, groups, top_groups, group_top
):
    draw, grouping = (
        Draw("cpu", seed=experts),
        {"groups": groups, "top_groups": top_groups, "group_top": group_top},
    )
    logits, bias = draw.normal(3 if target.is_emulated else 19, experts) * 2, draw.normal(experts) / 16
    assert_routes(target, Router(topk, scores=scores, selection_bias=bias, scale=2.5, **grouping), logits)
    assert_routes(target, Router(topk, scores=scores, normalize=False, **grouping), logits)


@everywhere
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_logits_and_bias_with_any_row_stride(target, dtype):
    draw = Draw("cpu", seed=0)
    router, wide = (
        Router(4, scores="sigmoid", selection_bias=draw.normal(37).to(dtype)),
        draw.normal(5, 41).to(dtype),
    )
    _, ids = target.put(router)(target.put(wide)[:, 1:38])
    assert torch.equal(ids.cpu(), reference.route(router, wide[:, 1:38])[1])


@everywhere
@pytest.mark.parametrize("bias", [None, torch.ones(96)], ids=["plain", "biased"])
def test_ties_go_to_the_lower_id_and_the_lower_group(target, bias):
    logits = torch.zeros(3, 96)
    logits[0, ::2], logits[1, [90, 70, 33]], logits[2, [95, 40, 30]] = -0.0, 1, 1
    _, ids = routed(target, Router(4, selection_bias=bias, groups=6, top_groups=2, group_top=2), logits)
    assert ids.tolist() == [[0, 1, 2, 3], [33, 70, 32, 34], [30, 40, 16, 17]]


@everywhere
@pytest.mark.parametrize("scores", SCORES)
def test_extreme_logits(target, scores):
    logits = torch.tensor(
        [
            [0, 1, NAN, 2, 3, 4],
            [-INF, -INF, -INF, 2, -INF, -INF],
            [-INF] * 6,
            [0, 1, 2, INF, 3, 4],
            [30, 50, 20, 40, 60, 25],
            [-30, -25, -20, -40, -18, -35],
            [-300, 0, -200, -400, -250, -500],
        ]
    )
    assert_routes(target, Router(3, scores=scores), logits)
    weights, ids = routed(target, Router(3, scores=scores), logits)
    assert ids[0].tolist() == [0, 1, 2] and weights[0].isnan().all()
    assert ids[1].tolist() == [3, 0, 1] and weights[1].tolist() == pytest.approx([1, 0, 0])


@everywhere
def test_a_bias_of_minus_infinity_stays_inside_the_chosen_groups(target):
    router = Router(3, selection_bias=torch.tensor([0, 0, 0, -INF, 5, -INF]), groups=2)
    assert routed(target, router, torch.zeros(1, 6))[1].tolist() == [[4, 3, 5]]


@everywhere
def test_padding_gets_no_expert(target):
    logits = torch.tensor([[0, 1.0, 2], [NAN, 0, 0], [2, 1, 0]])
    weights, ids = routed(target, Router(2), logits, padding=torch.tensor([False, True, False]))
    assert ids.tolist() == [[2, 1], [-1, -1], [0, 1]] and weights[1].tolist() == [0, 0]


def test_many_tokens(device):
    logits = Draw("cpu", seed=0).normal(5001, 40)
    weights, ids = Router(5)(layouts.padded(logits.to(device)))
    want = logits.topk(5)
    assert torch.equal(ids.cpu().long(), want.indices)
    torch.testing.assert_close(weights.cpu(), want.values.softmax(1))


@pytest.mark.parametrize("leading", [(), (0,), (2, 3), (2, 0)])
def test_any_leading_axes(leading):
    logits, padding = Draw("cpu", seed=0).normal(*leading, 8), torch.zeros(leading, dtype=torch.bool)
    weights, ids = Router(2)(logits, padding=padding)
    assert weights.shape == (*leading, 2) and torch.equal(ids.long(), logits.topk(2).indices)


def test_its_bias_may_change_and_its_options_may_not():
    router, logits = Router(1, selection_bias=torch.zeros(4)), torch.zeros(1, 4)
    router(logits)
    router.selection_bias[2] = 1
    assert router.bfloat16().selection_bias.dtype == torch.float32 and router(logits)[1].item() == 2
    router.selection_bias = torch.nn.Parameter(torch.eye(4)[3])
    assert router(logits)[1].item() == 3
    with pytest.raises(AttributeError, match="topk is fixed"):
        router.topk = 2
    assert router.topk == 1 and "scores='softmax'" in repr(router)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("topk", 0),
        ("topk", 33),
        ("topk", 9),
        ("topk", 2.0),
        ("scores", "relu"),
        ("selection_bias", [0.0] * 8),
        ("selection_bias", torch.zeros(9)),
        ("selection_bias", torch.zeros(8).double()),
        ("selection_bias", torch.zeros(16)[::2]),
        ("groups", 0),
        ("groups", 3),
        ("top_groups", 2),
        ("group_top", 9),
        ("normalize", "yes"),
        ("scale", 0),
        ("scale", NAN),
        ("logits", None),
        ("logits", torch.zeros(())),
        ("logits", torch.zeros(3, 8).int()),
        ("logits", torch.zeros(8, 3).T),
        ("logits", torch.zeros(3, 4097)),
        ("padding", torch.zeros(4).bool()),
    ],
)
def test_a_wrong_argument_is_named(name, value):
    arguments = {"topk": 2, "logits": torch.zeros(3, 8), "padding": None, name: value}
    logits, padding = arguments.pop("logits"), arguments.pop("padding")
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\)? must"):
        Router(**arguments)(logits, padding=padding)
