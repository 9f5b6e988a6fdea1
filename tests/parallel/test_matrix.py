import csv
import dataclasses

import pytest

import itfs
from itfs.cli.matrix import sweep as matrix
from tests.parallel import on_ranks

ONE_ROW_A_KERNEL = dataclasses.replace(
    matrix.QUICK, modes=("bf16",), chunks=(None,), dispatches=("all_gather",)
)


def read(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_quick_passes_every_dispatch_in_four_modes(tmp_path):
    path = tmp_path / "matrix.csv"
    assert matrix.run(path, quick=True)
    rows = read(path)
    passed = {(row["dispatch"], row["mode"]) for row in rows if row["success"] == "PASS"}
    assert len(passed) == 4 * 4
    masked = {(row["mode"], row["success"]) for row in rows if row["kernel"] == "masked_gemm"}
    assert masked == {("bf16", "SKIP"), ("fp8_block", "PASS"), ("int8_smooth", "SKIP"), ("nvfp4", "SKIP")}
    assert all(row["reason"] if row["success"] == "SKIP" else float(row["error"]) > 0 for row in rows)
    assert "0 FAIL" in matrix.table(path)


def test_each_broken_kernel_is_one_fail_and_the_run_goes_on(tmp_path):
    path = tmp_path / "matrix.csv"
    kernels = {
        "wrong": on_ranks.wrong_in_one_token,
        "crash": on_ranks.crashing,
        "raise": on_ranks.raising,
        "right": itfs.asm_moe,
    }
    path.write_text(",".join(matrix.COLUMNS) + "\n")  # an earlier run's file is replaced
    assert not matrix.run_grid(path, ONE_ROW_A_KERNEL, kernels, "cpu")
    rows = read(path)
    assert [row["success"] for row in rows] == ["FAIL", "FAIL", "FAIL", "PASS"]
    for row, reason in zip(rows, ("over the bound", "rank 1 died", "illegal address", ""), strict=True):
        assert reason in row["reason"]
    table = matrix.table(path)
    assert "1 PASS, 3 FAIL" in table and table.count("**FAIL**") == 3 and "rank 1 died" in table


def test_a_hang_is_a_fail(tmp_path):
    path, grid = tmp_path / "matrix.csv", dataclasses.replace(ONE_ROW_A_KERNEL, hang_seconds=1)
    assert not matrix.run_grid(path, grid, {"hang": on_ranks.hanging, "again": on_ranks.hanging}, "cpu")
    assert [row["reason"] for row in read(path)] == ["no answer in 1 s from rank 0, 1"] * 2


def test_table_reads_a_file_that_a_spreadsheet_saved(tmp_path):
    row = dict.fromkeys(matrix.COLUMNS, "1") | {"success": "PASS"}
    (tmp_path / "saved.csv").write_text(f"{','.join(row)}\r\n{','.join(row.values())}\r\n", "utf-8-sig")
    assert "1 PASS" in matrix.table(tmp_path / "saved.csv")


@pytest.mark.parametrize(
    "text",
    ["", "a,b\n1,2\n", ",".join(matrix.COLUMNS) + "\nbf16,4\n", "x" * 200_000, "\xff"],
    ids=["empty", "other columns", "cut short", "one long line", "not UTF-8"],
)
def test_table_refuses_other_files(tmp_path, text):
    (tmp_path / "other.csv").write_text(text, "latin-1")
    with pytest.raises(ValueError, match=r"other\.csv"):
        matrix.table(tmp_path / "other.csv")
