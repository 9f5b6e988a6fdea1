"""GEMM cases by their selector: which function takes them, and which rows they compute."""

import torch

import itfs


def gemm(**case):
    grouped = case.keys() & {"m_indices", "masked_m", "offsets"}
    return (itfs.fp8_grouped_gemm if grouped else itfs.fp8_gemm)(**case)


def make_ragged(case, rng):
    """Uneven groups, an empty one among them, and rows in no group."""
    groups, rows = len(case["rhs"][0]), case["lhs"][0].shape[-2]
    if "m_indices" in case:
        blocks = case["m_indices"].view(groups, -1)
        for group, block in enumerate(blocks):
            block[0 if group == 1 else rng.randint(1, len(block)) :] = -1
    elif "masked_m" in case:
        counts = [rows, 0, *(rng.randint(1, rows) for _ in range(groups))]
        case["masked_m"] = torch.tensor(counts[:groups], dtype=torch.int32)
        case["expected_m"] = rng.choice([None, 1, rows])
    elif "offsets" in case:
        ends = sorted(rng.randint(1, rows) for _ in range(groups))
        ends.insert(1, ends[min(1, groups - 1)] if groups > 1 else rows)
        case["offsets"] = torch.tensor(ends, dtype=rng.choice([torch.int32, torch.int64]))
    return case


def live_rows(case):
    a = case["lhs"][0]
    row = torch.arange(a.shape[-2])
    if "m_indices" in case:
        return case["m_indices"] >= 0
    if "masked_m" in case:
        return row < case["masked_m"][:, None]
    if "offsets" in case:
        return (case["offsets"][0] <= row) & (row < case["offsets"][-1])
    return torch.ones(a.shape[:-1], dtype=torch.bool)
