import multiprocessing
import os
import signal

import pytest

import itfs
from itfs.cli.matrix.world import World
from tests.parallel import on_ranks

MODES = ("bf16", "fp16", "fp8_block", "fp8_static", "fp8_smooth", "fp8_block_input", "int8_input", "int4")


@pytest.fixture(scope="module")
def world():
    """Smaller groups are made of its first ranks."""
    with World(8) as ranks:
        yield ranks


@pytest.mark.parametrize(
    ("counts", "experts", "modes"),
    [
        pytest.param([9], 5, ["fp8"], id="1 rank"),
        pytest.param([11, 6], 7, MODES, id="2 ranks"),
        pytest.param([5, 4], 3, ["nvfp4", "mxfp8", "uint4_zero"], id="Weights"),
        pytest.param([7, 0, 12], 8, ["bf16", "fp8"], id="3 ranks, one empty"),
        pytest.param([0, 3, 8, 1], 9, ["bf16", "fp8_block"], id="4 ranks, one empty"),
        pytest.param([2, 3, 1, 4], 3, ["fp8", "mxfp4"], id="a rank with no experts"),
        pytest.param([0, 0], 4, ["fp8"], id="no tokens at all"),
        pytest.param([3, 6, 0, 1, 2, 4, 1, 2], 60, ["bf16"], id="60 experts on 8 ranks"),
    ],
)
def test_every_dispatch_matches_the_reference(world, counts, experts, modes):
    world.run(on_ranks.matches_the_reference, counts, experts, modes)


def test_small_integers_come_out_exact_in_place(world):
    world.run(on_ranks.is_exact_on_small_integers, [5, 0, 9])


def test_the_first_ranks_hold_one_expert_more(world):
    held = world.run(on_ranks.local_experts, 60)
    assert [len(experts) for experts in held] == [8, 8, 8, 8, 7, 7, 7, 7]
    assert [expert for experts in held for expert in experts] == list(range(60))


def test_fixed_buffers_read_nothing_on_the_host(world):
    world.run(on_ranks.fixed_buffers_replay_with_new_routing, [11, 4])


@pytest.mark.parametrize(
    "promise",
    [
        on_ranks.sends_a_token_once_to_each_rank_that_needs_it,
        on_ranks.batch_invariant_bits_do_not_depend_on_the_other_tokens,
        on_ranks.chunks_bound_the_rows_that_a_kernel_sees,
        on_ranks.fp16_sums_saturate,
        on_ranks.backward_is_an_error,
        on_ranks.a_pending_input_is_waited_for_and_a_tracer_is_refused,
        on_ranks.a_compiled_caller_gets_the_eager_bits,
        on_ranks.bad_construction_is_refused,
        on_ranks.a_bad_argument_fails_every_rank_and_keeps_them_in_step,
        on_ranks.too_many_tokens_on_every_rank_loses_nothing,
        on_ranks.too_many_tokens_on_one_rank_times_the_other_out,
    ],
)
def test_promise(world, promise):
    world.run(promise, seconds=120)


def test_a_dead_rank_is_an_error_for_the_others(tmp_path):
    context = multiprocessing.get_context("forkserver")
    args = (str(tmp_path / "store"), dict(os.environ))
    processes = [context.Process(target=on_ranks.outlive_a_dead_rank, args=(r, *args)) for r in range(3)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(120)
        assert [process.exitcode for process in processes] == [0, -signal.SIGKILL, 0]
    finally:
        for process in processes:
            process.kill()


def test_a_process_group_is_needed():
    with pytest.raises(ValueError, match="init_process_group"):
        itfs.ExpertParallel(8)


@pytest.mark.gpu
def test_two_ranks_share_a_gpu_over_gloo():
    with World(2) as world:
        world.run(on_ranks.is_exact_on_small_integers, [5, 9], "cuda", seconds=60)
        world.run(on_ranks.matches_the_reference, [11, 6], 7, MODES, "cuda", seconds=60)
        world.run(on_ranks.matches_the_reference, [0, 9], 60, ["bf16", "fp8"], "cuda", seconds=60)


@pytest.mark.gpu
def test_nccl_runs_and_is_captured_in_a_graph():
    with World(1, "nccl") as world:
        world.run(on_ranks.matches_the_reference, [11], 7, ["bf16", "fp8_block"], "cuda", seconds=60)
        world.run(on_ranks.fixed_buffers_replay_with_new_routing, [11], "cuda", seconds=60)
