"""Runs Granite's experts on the bytes that the compressed-tensors library packs them into.

    pip install compressed-tensors transformers
    python examples/granite_four_bit.py [--layer 5 12 23]    # downloads 2.7 GB once

The reference is the model's own experts module in float32, on that library's own dequantisation, with
activations and routing recorded from real text. Each row must be within 1% of it.
"""

import argparse
import copy
import sys
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

import itfs

ROW_BOUND = 0.01
# For each of that library's schemes: its name for the packing, and ours.
SCHEMES = {
    "W4A16": ("pack-quantized", "uint4"),
    "W4A16_ASYM": ("pack-quantized", "uint4"),
    "MXFP4A16": ("mxfp4-pack-quantized", "mxfp4"),
    "NVFP4A16": ("nvfp4-pack-quantized", "nvfp4"),
}

Tensors = dict[str, torch.Tensor]  # one projection's, by their names in a checkpoint


def pack(weight: torch.Tensor, name: str) -> tuple[Tensors, torch.Tensor]:
    """A matrix as compressed-tensors saves it, and the matrix that it reads back from those bytes."""
    scheme = preset_name_to_scheme(name, ["Linear"])
    low, high = weight.unflatten(1, (-1, scheme.weights.group_size)).aminmax(dim=2)
    state = {"weight": weight}
    if name == "NVFP4A16":
        state["weight_global_scale"] = generate_gparam(low.min(), high.max())
    fitted = calculate_qparams(low, high, scheme.weights, state.get("weight_global_scale"))
    state["weight_scale"], state["weight_zero_point"] = fitted
    compressor = BaseCompressor.get_value_from_registry(SCHEMES[name][0])
    saved = compressor.compress(state, scheme)
    return saved, compressor.decompress(saved, scheme)["weight"]


def weights_of(experts: list[Tensors], format: str) -> itfs.Weights:
    stacked = {key: torch.stack([expert[key] for expert in experts]) for key in experts[0]}
    options = {}
    if "weight_global_scale" in stacked:  # compressed-tensors divides by it
        options["global_scale"] = 1 / stacked["weight_global_scale"].flatten()
    if "weight_zero_point" in stacked:  # a word holds those of eight rows
        nibbles = stacked["weight_zero_point"][:, :, None] >> torch.arange(0, 32, 4)[:, None] & 15
        options["zero_point"] = nibbles.flatten(1, 2).to(torch.uint8)
    return itfs.Weights(stacked["weight_packed"], stacked["weight_scale"], format=format, **options)


def worst_row_error(experts: Any, inputs: tuple[torch.Tensor, ...], name: str, device: str) -> float:
    """`inputs` are x, the ids and the weights. Decode and prefill take different kernels, so both run."""
    stacks, matrices = [], []
    for projection in (*experts.gate_up_proj.data.chunk(2, dim=1), experts.down_proj.data):
        saved, read_back = zip(*(pack(matrix.contiguous(), name) for matrix in projection), strict=True)
        stacks.append(weights_of(list(saved), SCHEMES[name][1]))
        matrices.append(torch.stack(read_back).float())
    owner = copy.deepcopy(experts)
    owner.gate_up_proj.data, owner.down_proj.data = torch.cat(matrices[:2], dim=1), matrices[2]
    want = owner(inputs[0].float(), inputs[1], inputs[2].float())

    layer = itfs.MoE(itfs.Weights.join(*stacks[:2]), stacks[2]).to(device)
    x, ids, weight = (tensor.to(device) for tensor in inputs)
    in_eights = torch.cat(
        [layer(*batch) for batch in zip(x.split(8), weight.split(8), ids.split(8), strict=True)]
    )
    got = torch.stack([layer(x, weight, ids), in_eights]).cpu()
    return ((got - want).norm(dim=2) / want.norm(dim=1)).max().item()


@torch.no_grad()
def main() -> int:
    from granite_layer import TEXT, record_inputs

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layer", type=int, nargs="+", choices=range(24), default=[5, 12, 23], metavar="N")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()
    recorded, passed = record_inputs(TEXT, None), True
    for index in options.layer:
        for name in SCHEMES:
            error = worst_row_error(*recorded[index], name, options.device)
            passed &= error < ROW_BOUND
            verdict = "ok" if error < ROW_BOUND else "FAILED"
            print(f"{verdict}  layer {index}, {name} on {options.device}: worst row {error:.2%}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
