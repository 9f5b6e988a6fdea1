"""The tuned choices that this process knows: its own, ITFS_TUNING_FILE's and those of its bundles."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch

from itfs import bundle, settings
from itfs.errors import Error
from itfs.runtime import memo
from itfs.runtime.problem import DEFAULT, Choice, Problem
from itfs.tuning import file as tuning_file
from itfs.tuning.file import Entry, Key

# What the best tactic depends on. Strides, biases, the activation and a router hardly matter.
_BUCKETED = ("tokens", "m", "expected_m", "expected_rows")
_EXACT = (
    *("topk", "experts", "global_experts", "hidden", "inter", "gated", "a16", "hidden_states_dtype"),
    *("fc1_block_rows", "fc1_block_columns", "fc2_block_rows", "fc2_block_columns"),
    *("layout", "groups", "n", "k", "b_prepared", "a_dtype"),
)
_PRESENT = (
    "fc1_smooth_scale",
    "fc2_smooth_scale",
    "per_tensor_quant_scale",
    "a_scale",
    "counts",
    "fc1_zero_point",
    "shared_w1",
)

tuned: dict[Key, Entry] = {}
_from_files: dict[object, list[dict[Key, Entry]]] = memo.call_cache()  # by the settings that name them
_reads_files = ContextVar("reads_files", default=True)


def lookup(problem: Problem) -> Choice:
    return known(problem) or DEFAULT


def known(problem: Problem) -> Choice | None:
    """The tuned choice for the bucket of `problem`, if it has one that is not stale."""
    tables = [table for table in (tuned, *_file_tables()) if table]
    if not tables or not tunable(problem):
        return None
    key = key_of(problem)
    for entry in filter(None, (table.get(key) for table in tables)):
        if entry.build == problem.library().build_id:
            return _usable(problem, Choice(entry.tactic, entry.fixed_n_k is not None))
        warnings.warn(
            f"Ignoring tactics for {key.op}_{key.weights} that were tuned with another build of the "
            "kernels. Tune again to replace them.",
            stacklevel=1,
        )
    return None


def tunable(problem: Problem) -> bool:
    """Tactics may sum in different orders, so batch_invariant can't have one for each bucket."""
    sizes = problem.sizes
    return not sizes.get("batch_invariant") and bool(sizes.get("tokens") or sizes.get("m"))


def key_of(problem: Problem) -> Key:
    device, sizes = problem.device, problem.sizes
    words = [f"{name}<={bucket(sizes[name])}" for name in _BUCKETED if sizes.get(name)]
    words += [f"{name}={sizes[name]:d}" for name in _EXACT if sizes.get(name)]
    words += [name for name in _PRESENT if name in problem.present()]
    gpu = "cpu" if device.type == "cpu" else torch.cuda.get_device_name(device)
    return Key(gpu, problem.config.arch, problem.op, problem.weights, " ".join(words))


def bucket(tokens: int) -> int:
    return 1 << (tokens - 1).bit_length()


def adopt(entries: Mapping[Key, Entry]) -> None:
    tuned.update(entries)
    memo.clear()


def read(path: Path) -> dict[Key, Entry]:
    try:
        return tuning_file.read(path)
    except (OSError, ValueError) as error:
        warnings.warn(f"Ignoring a tuning file: {error}", stacklevel=1)
        return {}


@contextmanager
def without_files() -> Iterator[None]:
    """This thread's calls ignore the choices in ITFS_TUNING_FILE and in the bundles."""
    token = _reads_files.set(False)
    try:
        yield
    finally:
        _reads_files.reset(token)


def _file_tables() -> list[dict[Key, Entry]]:
    """Read once: a new token count must not wait for a disk, nor fail because a bundle has gone."""
    if not _reads_files.get():
        return []
    path = settings.tuning_file()
    key = (path, *settings.bundles())
    tables = _from_files.get(key)
    if tables is None:
        tables = _from_files[key] = [read(each) for each in (path, *bundle.tuning_files()) if each]
    return tables


def _usable(problem: Problem, choice: Choice) -> Choice:
    try:
        problem.plan(choice)
    except ValueError:
        return DEFAULT  # a limit of the tactic lies inside the bucket
    except Error as error:
        warnings.warn(f"Using the default tactic, as the tuned one can't be loaded: {error}", stacklevel=1)
        return DEFAULT
    return choice
