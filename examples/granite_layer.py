"""Checks asm_moe on Granite's own layers, with activations and routing recorded from real text.

    python examples/granite_layer.py [--layer 12] [--text FILE]    # downloads 2.7 GB once
    python examples/granite_layer.py --save-shard shard.pt         # also saves 13 MiB of one layer
    python examples/granite_layer.py --check-shard shard.pt        # needs no checkpoint, nor transformers

The reference is the model's own experts module in float32; each bf16 row must be within 1% of it.
"""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch

import itfs

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROW_BOUND = 0.01
SHARD_INTER, SHARD_TOKENS = 64, 160  # one rank's part of every expert, at a tensor parallelism of 8
TEXT = """The harbour froze in the second week of January, and for nineteen days no ship came in.
The baker ran out of white flour first, then of rye. "We have been through worse," said the ferryman,
who had not. By the time the icebreaker arrived, the children had laid out a football pitch between
the piers, and the town council had voted, 7 to 2, to buy a larger shed for grain.

def median(values):
    ordered = sorted(values)
    return ordered[len(ordered) // 2]

Am nächsten Morgen roch die ganze Stadt wieder nach frischem Brot."""

Recording = dict[str, torch.Tensor]  # asm_moe's arguments, and "expected"


def record_inputs(text: str, layer: int | None) -> dict[int, tuple[Any, tuple[torch.Tensor, ...]]]:
    """Runs the model in bf16. Returns each layer's experts module, and what that was called with."""
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16, experts_implementation="eager")
    if layer is not None and not 0 <= layer < len(model.layers):
        raise ValueError(f"--layer must be from 0 to {len(model.layers) - 1}, got {layer}")
    recorded = {}
    hooks = [
        model.layers[index].block_sparse_moe.experts.register_forward_pre_hook(
            lambda experts, inputs, index=index: recorded.update({index: (experts, inputs)})
        )
        for index in (range(len(model.layers)) if layer is None else [layer])
    ]
    model(**AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt"))
    for hook in hooks:
        hook.remove()  # or a copy of the module would record over it
    return recorded


def evaluate(experts: Any, x: torch.Tensor, topk_ids: torch.Tensor, topk_weight: torch.Tensor) -> Recording:
    return {
        "hidden_states": x,
        "w1": experts.gate_up_proj.data,
        "w2": experts.down_proj.data,
        "topk_weight": topk_weight,
        "topk_ids": topk_ids,
        "expected": copy.deepcopy(experts).float()(x.float(), topk_ids, topk_weight.float()),
    }


def shard_of(experts: Any, inputs: tuple[torch.Tensor, ...]) -> Recording:
    shard = copy.deepcopy(experts)
    gate, up = experts.gate_up_proj.data.chunk(2, dim=1)
    shard.gate_up_proj.data = torch.cat([gate[:, :SHARD_INTER], up[:, :SHARD_INTER]], dim=1)
    shard.down_proj.data = experts.down_proj.data[:, :, :SHARD_INTER].contiguous()
    return evaluate(shard, *(tensor[:SHARD_TOKENS].clone() for tensor in inputs))


def check(name: str, recording: Recording, device: str) -> bool:
    """Decode and prefill take different kernels on a GPU, so the tokens go through both ways."""
    x, w1, w2, weight, ids, expected = (
        recording[key].to(device)
        for key in ("hidden_states", "w1", "w2", "topk_weight", "topk_ids", "expected")
    )
    batches = zip(x.split(8), weight.split(8), ids.split(8), strict=True)
    results = {
        "at once": itfs.asm_moe(x, w1, w2, weight, ids),
        "in eights": torch.cat([itfs.asm_moe(rows, w1, w2, *routing) for rows, *routing in batches]),
        "batch-invariant": itfs.asm_moe(x, w1, w2, weight, ids, batch_invariant=True),
    }
    errors = {
        way: ((got - expected).norm(dim=1) / expected.norm(dim=1)).max() for way, got in results.items()
    }
    passed = all(error < ROW_BOUND for error in errors.values())
    worst = ", ".join(f"{error:.2%} {way}" for way, error in errors.items())
    inputs = f"{len(x)} tokens, inputs up to {x.abs().max():.0f}"
    print(f"{'ok' if passed else 'FAILED'}  {name} on {device}, {inputs}: worst row {worst}")
    return passed


def run(options: argparse.Namespace) -> bool:
    if options.check_shard:
        return check("shard", torch.load(options.check_shard, weights_only=True), options.device)
    text = options.text.read_text(encoding="utf-8") if options.text else TEXT
    if not text.strip():
        raise ValueError(f"--text must hold some text, but {options.text} is empty")
    layers = record_inputs(text, options.layer)
    if options.save_shard:
        hardest = max(layers, key=lambda index: layers[index][1][0].abs().max())
        torch.save(shard_of(*layers[hardest]), options.save_shard)
        print(f"Saved a shard of layer {hardest}, which has the largest inputs, to {options.save_shard}")
    passed = [
        check(f"layer {index}", evaluate(experts, *inputs), options.device)
        for index, (experts, inputs) in layers.items()
    ]
    return all(passed)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layer", type=int, help="default: every layer")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; default: some prose and code")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--save-shard", type=Path, metavar="FILE")
    parser.add_argument("--check-shard", type=Path, metavar="FILE")
    try:
        with torch.no_grad():
            return 0 if run(parser.parse_args()) else 1
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
