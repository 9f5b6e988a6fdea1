"""What the tests run inside each rank. A body serves the CPU and the GPU alike."""

import contextlib
import functools
import os
import signal
import time
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import itfs
from itfs import reference
from itfs.cli.matrix.row import shard
from itfs.parallel.expert_parallel import DISPATCHES
from itfs.reference import cases

FORMS = [(dispatch, fixed) for dispatch in DISPATCHES for fixed in (False, True)]
TIMEOUT = timedelta(seconds=2)


@functools.cache
def first(ranks):
    """The group of the first ranks, or None outside it. All ranks must ask."""
    group = dist.new_group(list(range(ranks)))
    return group if dist.get_rank() < ranks else None


def impatient(ranks):
    """A new group of the first ranks that soon times out, though they may take long to meet."""
    group = dist.new_group(list(range(ranks)))
    if dist.get_rank() < ranks:
        dist.barrier(group)
        group.set_timeout(TIMEOUT)
    return group


def layer_and_share(case, counts, dispatch, fixed=False, group=None, **options):
    """ExpertParallel for `case`, this rank's arguments, and which tokens those are."""
    rank = dist.get_rank(group)
    if dispatch == "all_reduce":
        counts, rank = [sum(counts)], 0
    mine = slice(sum(counts[:rank]), sum(counts[: rank + 1]))
    max_tokens = max(counts) + 2 if fixed else None
    moe = itfs.ExpertParallel(len(case["w1"]), group, dispatch, max_tokens=max_tokens, **options)
    return moe, shard(case, mine, moe.local_experts), mine


def matches_the_reference(counts, experts, modes, device="cpu"):
    if (group := first(len(counts))) is None:
        return
    for mode in modes:
        case = cases.moe_case(mode, tokens=sum(counts), experts=experts, topk=3, bias=True, device=device)
        case["topk_ids"] = ids = case["topk_ids"].long()
        if len(ids):
            ids[0] = torch.tensor([-1, experts, 2**32])  # routed nowhere, whatever the states
            ids[1] = experts - 1
            case["topk_weight"][0] = torch.nan
            case["hidden_states"][0].view(torch.uint8).fill_(0xFF)
        want = reference.moe(**case)
        bound = reference.moe_bound(case, want)
        for dispatch, fixed in FORMS:
            for chunk_tokens in (None, 5):
                form = (mode, dispatch, fixed, chunk_tokens)
                moe, share, mine = layer_and_share(
                    case, counts, dispatch, fixed, group, chunk_tokens=chunk_tokens
                )
                got = moe(**share)
                assert got.shape == want[mine].shape and got.device == want.device, form
                assert got.dtype == (torch.float16 if mode == "fp16" else torch.bfloat16), form
                assert reference.worst_row_error(got, want[mine]) <= bound, form


def is_exact_on_small_integers(counts, device="cpu"):
    """Expert e is the identity times e + 1, so a row that goes astray can't hide in a bound."""
    if (group := first(len(counts))) is None:
        return
    draw, tokens, experts, hidden = cases.Draw(device, 0), sum(counts), 7, 16
    eye, factor = torch.eye(hidden, device=device), torch.arange(1, experts + 1, device=device)
    x, ids, weight = (
        draw.integers(0, 2, tokens, hidden),
        draw.integers(0, 6, tokens, 3),
        draw.integers(1, 2, tokens, 3),
    )
    case = {
        "hidden_states": x.bfloat16(),
        "w1": eye.repeat(experts, 1, 1).bfloat16(),
        "w2": (eye * factor[:, None, None]).bfloat16(),
        "topk_weight": weight.float(),
        "topk_ids": ids,
        "activation": "relu2",
    }
    want = x.square() * (weight * (ids + 1)).sum(1, keepdim=True)
    for dispatch, fixed in FORMS:
        moe, share, mine = layer_and_share(case, counts, dispatch, fixed, group, chunk_tokens=4)
        share["hidden_states"] = states = share["hidden_states"].clone()
        assert moe(**share, output=states) is states
        assert torch.equal(states.long(), want[mine]), (dispatch, fixed)


def local_experts(experts):
    return itfs.ExpertParallel(experts).local_experts


def sends_a_token_once_to_each_rank_that_needs_it():
    if (group := first(3)) is None:
        return
    routing = 4 * 4 * 2  # four int32 ids and four float32 weights
    for mode, row_bytes in (("bf16", 512), ("fp8_block", 256 + 16), ("fp8_a16", 512), ("fp8_smooth", 512)):
        case = cases.moe_case(mode, tokens=9, experts=6, topk=4)
        case["topk_ids"] = torch.tensor([[0, 1, 0, 1], [0, 1, 4, 5], [-1, 6, -1, 6]]).repeat(3, 1)
        moe, share, _ = layer_and_share(case, [3, 3, 3], "all_to_all", group=group)
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            moe(**share)
        _, sent, _, sent_counts = spy.call_args_list[0].args
        assert sent_counts == [2, 0, 1]
        assert sent.nbytes == 3 * (row_bytes + routing)


def batch_invariant_bits_do_not_depend_on_the_other_tokens():
    if (group := first(4)) is None:
        return
    case = cases.moe_case(tokens=24, experts=8, topk=8) | {"batch_invariant": True}
    for dispatch in DISPATCHES:
        results = []
        for chunk_tokens in (None, 2):
            moe, share, _ = layer_and_share(case, [6] * 4, dispatch, group=group, chunk_tokens=chunk_tokens)
            results.append(moe(**share))
        assert torch.equal(*results), dispatch


def chunks_bound_the_rows_that_a_kernel_sees():
    if (group := first(2)) is None:
        return
    case = cases.moe_case(tokens=30, experts=2, topk=2)
    for dispatch, fixed in FORMS:
        moe, share, _ = layer_and_share(case, [21, 9], dispatch, fixed, group, chunk_tokens=4)
        moe._kernel = spy = mock.Mock(wraps=itfs.asm_moe)
        moe(**share, workspace=torch.empty(16, dtype=torch.uint8))
        assert max(len(call.kwargs["hidden_states"]) for call in spy.call_args_list) <= 2 * 4


def fp16_sums_saturate():
    if (group := first(2)) is None:
        return
    case = cases.moe_case("fp16", tokens=4, experts=2, topk=2, bias=True)
    case["w2_bias"].fill_(60000)
    case["topk_weight"].fill_(1)
    for dispatch, fixed in FORMS:
        moe, share, _ = layer_and_share(case, [2, 2], dispatch, fixed, group)
        assert (moe(**share) == 65504).all(), (dispatch, fixed)


def backward_is_an_error():
    if (group := first(2)) is None:
        return
    moe, share, _ = layer_and_share(cases.moe_case(tokens=4), [2, 2], "all_to_all", group=group)
    share["hidden_states"].requires_grad_()
    with pytest.raises(NotImplementedError, match="ExpertParallel is for inference"):
        moe(**share).sum().backward()


def a_compiled_caller_gets_the_eager_bits():
    if (group := first(2)) is None:
        return
    case = cases.moe_case("fp8_block", tokens=9)
    for dispatch, fixed in FORMS:
        moe, share, _ = layer_and_share(case, [5, 4], dispatch, fixed, group)
        compiled = torch.compile(lambda moe, share: -moe(**share), backend="eager")
        assert torch.equal(compiled(moe, share), -moe(**share)), (dispatch, fixed)


def bad_construction_is_refused():
    outside = dist.new_group([0])
    for arguments, kind, message in (
        ({"num_experts": 0}, ValueError, "num_experts"),
        ({"num_experts": 8.0}, TypeError, "num_experts"),
        ({"dispatch": "ring"}, ValueError, "all_to_all, all_gather or all_reduce"),
        ({"max_tokens": 0}, ValueError, "max_tokens"),
        ({"chunk_tokens": -1}, ValueError, "chunk_tokens"),
        ({"group": outside if dist.get_rank() else "world"}, TypeError, "member"),
    ):
        with pytest.raises(kind, match=message):
            itfs.ExpertParallel(**{"num_experts": 8} | arguments)


def a_bad_argument_fails_every_rank_and_keeps_them_in_step():
    if (group := first(3)) is None:
        return
    case, culprit = cases.moe_case(tokens=9, experts=6), dist.get_rank() == 1
    want = reference.moe(**case)
    for dispatch in DISPATCHES:
        moe, share, mine = layer_and_share(case, [3, 3, 3], dispatch, group=group)
        longer = torch.cat([share["hidden_states"], share["hidden_states"][:1]])
        share["hidden_states"], shifted = longer[:-1], longer[1:]
        for name, value in (
            ("w1", case["w1"]),
            ("hidden_states", None),
            ("topk_ids", share["topk_ids"].float()),
            ("activation", "tanh"),
            ("expert_mask", torch.ones(6)),
            ("workspace", share["hidden_states"]),
            ("output", shifted),
            ("no_such_option", 1),
        ):
            kind, message = ((TypeError, ValueError), name) if culprit else (itfs.Error, "rank 1 could not")
            with pytest.raises(kind, match=message):
                moe(**share | ({name: value} if culprit else {}))
        fewer_slots = {name: share[name][:, :1] for name in ("topk_ids", "topk_weight")}
        with pytest.raises(ValueError, match="every rank must make the same call"):
            moe(**share | (fewer_slots if culprit else {}))
        assert reference.worst_row_error(moe(**share), want[mine]) < reference.BOUND_16_BIT


def too_many_tokens_on_every_rank_loses_nothing():
    if (group := first(2)) is None:
        return
    case = cases.moe_case(tokens=8)
    moe, share, mine = layer_and_share(case, [4, 4], "all_to_all", True, group)
    with pytest.raises(ValueError, match="max_tokens=6 rows, got 8"):
        moe(**shard(case, slice(8), moe.local_experts))
    assert reference.worst_row_error(moe(**share), reference.moe(**case)[mine]) < reference.BOUND_16_BIT


def too_many_tokens_on_one_rank_times_the_other_out():
    group = impatient(2)
    if dist.get_rank() > 1:
        return
    case = cases.moe_case(tokens=8)
    moe, share, _ = layer_and_share(case, [4, 4], "all_to_all", True, group)
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timed out"):
            moe(**share)
        return
    with pytest.raises(ValueError, match="max_tokens"):
        moe(**shard(case, slice(8), moe.local_experts))
    store = group.get_group_store()
    usual = store.timeout
    store.set_timeout(TIMEOUT)
    with pytest.raises(itfs.Error, match="out of step"):
        moe(**share)  # would otherwise answer rank 0's earlier call
    store.set_timeout(usual)


def outlive_a_dead_rank(rank, store_path, environ):
    """A process's whole life: rank 1 is killed in its kernel, and the others try every form."""
    os.environ.update(environ, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store_path, 3), rank=rank, world_size=3)
    case = cases.moe_case(tokens=9, experts=6, topk=6)
    itfs.asm_moe(**case)  # compiles, if need be, before any timeout counts
    groups = [impatient(3) for _ in FORMS]
    for (dispatch, fixed), group in zip(FORMS, groups, strict=True):
        moe, share, _ = layer_and_share(case, [3, 3, 3], dispatch, fixed, group)
        if rank == 1:
            moe._kernel = lambda **arguments: os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError):
            moe(**share)
        del moe
        dist.destroy_process_group(group)


class _NoHostReads(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags), func
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def _no_host_reads():
    with _NoHostReads(), mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError("tolist")):
        yield


def _replayer(call, device):
    """A function that repeats `call`: from a graph on a GPU, and forbidden to read values on the CPU."""
    call()
    if device == "cpu":
        return _no_host_reads()(call)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog is another thread
        result = call()
    return lambda: (graph.replay(), result)[1]


def fixed_buffers_replay_with_new_routing(counts, device="cpu"):
    if (group := first(len(counts))) is None:
        return
    for mode in ("bf16", "fp8_block"):
        for dispatch in DISPATCHES:
            case = cases.moe_case(mode, tokens=sum(counts), experts=8, topk=3, device=device)
            moe, share, mine = layer_and_share(case, counts, dispatch, True, group, chunk_tokens=8)
            replay = _replayer(functools.partial(moe, **share), device)
            for ids in (cases.routing(sum(counts), 8, 3, device=device, seed=5)["topk_ids"], 7):
                case["topk_ids"][:] = ids  # the second is the worst routing: all to one rank
                case["hidden_states"].neg_()
                want = reference.moe(**case)
                error = reference.worst_row_error(replay(), want[mine])
                assert error <= reference.moe_bound(case, want), (mode, dispatch)


def wrong_in_one_token(**arguments):
    result = itfs.asm_moe(**arguments)
    result[3] *= 1.1
    return result


def crashing(**arguments):
    return os.kill(os.getpid(), signal.SIGKILL) if dist.get_rank() else time.sleep(600)


def hanging(**arguments):
    time.sleep(600)


def raising(**arguments):
    raise RuntimeError("illegal address")


def a_pending_input_is_waited_for_and_a_tracer_is_refused():
    from torch.distributed._functional_collectives import AsyncCollectiveTensor
    from torch.fx.experimental.proxy_tensor import make_fx

    ranks = dist.get_world_size()
    moe, share, _ = layer_and_share(cases.moe_case(tokens=ranks), [1] * ranks, "all_gather")
    x = share.pop("hidden_states")
    assert torch.equal(moe(AsyncCollectiveTensor(x), **share), moe(x, **share))
    with pytest.raises(RuntimeError, match="ExpertParallel can't be recorded"):
        make_fx(lambda x: moe(x, **share))(x)
