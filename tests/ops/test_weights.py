"""quantize, from_aiter and the low-latency layout, against their definitions element by element."""

import itertools

import pytest
import torch

import itfs
from itfs.ops import weights
from itfs.reference.cases import FNUZ, FP8, Draw


def int4_values(words):
    nibbles = (words.view(torch.int32)[..., None] >> torch.arange(0, 32, 4)) & 0xF
    return torch.where(nibbles < 8, nibbles, nibbles - 16).flatten(-2)


@pytest.mark.parametrize(("dtype", "largest"), [(FP8, 448), (FNUZ, 240), (torch.int8, 127), ("int4", 7)])
@pytest.mark.parametrize("block_shape", [None, (128, 128), (32, 64), (1, 128)])
def test_quantize_rounds_each_block_to_its_own_scale(dtype, largest, block_shape, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_ELEMENTS", 70_000)
    w = Draw("cpu", seed=0).normal(3, 150, 200).bfloat16()
    w[1, :128] = 0
    q, scale = itfs.quantize(w, dtype, block_shape)
    values = (int4_values(q) if dtype == "int4" else q).float()
    rows, columns = block_shape or (1, 200)
    assert scale.shape == (3, -(-150 // rows), -(-200 // columns))
    for e, i, j in itertools.product(*map(range, scale.shape)):
        block = e, slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        exact = w[block].float() / scale[e, i, j]
        half_step = 0.5 if largest < 240 else (exact.abs() / 16).clamp(min=2**-10)
        assert ((values[block] - exact).abs() <= half_step).all()
        assert values[block].abs().max() == (largest if w[block].any() else 0)


def test_a_row_whose_scale_would_underflow_becomes_zeros():
    q, scale = itfs.quantize(torch.tensor([[1e-44, 0.0]]), FP8)
    assert not (q.float() * scale).any()


def test_quantize_keeps_any_leading_axes():
    for shape in ((5, 16), (2, 3, 5, 16), (0, 16)):
        q, scale = itfs.quantize(torch.ones(shape), "int4")
        assert (q.shape, q.dtype, scale.shape) == ((*shape[:-1], 2), torch.int32, (*shape[:-1], 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, FNUZ])
def test_from_aiter_undoes_the_shuffle(dtype):
    w = Draw("cpu", seed=0).integers(-100, 100, 2, 32, 96).to(dtype)
    n, j, v = torch.arange(32)[:, None], torch.arange(96), 16 // w.element_size()
    place = n // 16 * 16 * 96 + j // v * 16 * v + n % 16 * v + j % v
    shuffled = torch.empty(2, 32 * 96)
    shuffled[:, place] = w.float()
    shuffled = shuffled.view(w.shape).to(dtype)
    shuffled.is_shuffled = True
    plain = itfs.from_aiter(shuffled)
    assert plain.dtype == dtype and plain.is_contiguous() and torch.equal(plain.float(), w.float())
    with pytest.raises(ValueError, match="row-major already"):
        itfs.from_aiter(plain)


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32])
@pytest.mark.parametrize("columns", [32, 96])
def test_from_aiter_undoes_the_int4_packing(dtype, columns):
    values, words = Draw("cpu", seed=0).integers(-8, 7, 32, columns), [0] * (32 * columns // 8)
    for n, column in itertools.product(range(32), range(columns)):
        word = ((n // 16 * (columns // 32) + column // 32) * 16 + n % 16) * 4 + column % 32 // 8
        words[word] |= (int(values[n, column]) & 0xF) << 4 * (column % 8 // 2 + 4 * (column % 2))
    packed = torch.tensor(words, dtype=torch.uint32).view(dtype).view(32, -1)
    assert torch.equal(int4_values(itfs.from_aiter(packed)), values)
    assert packed.view(torch.uint32).flatten().tolist() == words


def test_the_low_latency_layout_is_flashinfers():
    w = Draw("cpu", seed=0).integers(0, 255, 96, 256).to(torch.uint8)
    prepared = itfs.prepare_low_latency_gemm_weights(w.view(FP8), {})
    r, j = torch.arange(96)[:, None], torch.arange(256)
    assert (prepared.shape, prepared.dtype) == ((2, 96, 128), FP8)
    got = prepared.view(torch.uint8)[j // 128, 32 * (r // 32) + 8 * (r % 4) + r % 32 // 4, j % 128]
    assert torch.equal(got, w)
