"""Torch's private shortcuts and their public stand-bys must do the same."""

import pytest
import torch

from itfs.runtime import shortcuts

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True, params=["private", "public"])
def way(request, monkeypatch):
    if request.param == "public":
        monkeypatch.setattr(shortcuts, "_private", lambda path: None)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(7,), (1, 16), torch.Size([3, 5, 8]), (0, 16), (4, 0, 16)])
def test_an_allocator_gives_a_new_dense_tensor_each_time(shape, device):
    allocate = shortcuts.allocator(shape, torch.bfloat16, torch.device(device))
    first, second, like = allocate(), allocate(), torch.empty(shape, dtype=torch.bfloat16, device=device)
    assert (first.shape, first.stride()) == (like.shape, like.stride())
    assert (first.dtype, first.device) == (like.dtype, like.device)
    assert first.data_ptr() != second.data_ptr() or not first.numel()


@pytest.mark.gpu
@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_an_allocator_keeps_to_its_device_whichever_is_current():
    allocate = shortcuts.allocator((4,), torch.uint8, torch.device("cuda", 1))
    for current in (0, 1):
        with torch.cuda.device(current):
            assert allocate().device.index == 1


@pytest.mark.parametrize("device", DEVICES)
def test_a_lender_never_lends_memory_twice_at_once_and_takes_it_back(device):
    device = torch.device(device)
    take, give = shortcuts.lender(4096, device)
    stream, before = shortcuts.stream_getter(device)(), torch.cuda.memory_allocated()
    first, second = take(stream), take(stream)
    assert abs(first - second) >= 4096 and first % 16 == second % 16 == 0
    assert torch.cuda.memory_allocated() - before == (8192 if device.type == "cuda" else 0)
    give(first), give(second)
    assert torch.cuda.memory_allocated() == before


def test_a_matcher_sees_every_difference_but_the_address():
    first, second = torch.ones(3), torch.ones(4, 6)
    matches = shortcuts.matcher(first, second)
    assert matches(first.clone(), second.clone())
    others = [second.half(), second.view(6, 4), second[None], torch.ones(4, 8)[:, :6], second.to("meta")]
    others += [second.to_sparse(), second.clone().requires_grad_(), second.numpy(), None]
    assert not any(matches(first, other) for other in others)
