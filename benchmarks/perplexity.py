"""A model's perplexity on a page of text: eager transformers, then itfs in bf16, FP8 and int8.

    python benchmarks/perplexity.py TEXT_FILE [--model ID] [--tokens 1024]

Exits with 1 if a result is further from eager's than its limit.
"""

import argparse
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import itfs

VARIANTS = (  # name, weight type, block shape, limit
    ("bf16", None, None, 0.005),
    ("FP8 by channel", torch.float8_e4m3fn, None, 0.03),
    ("FP8 by 128 x 128 block", torch.float8_e4m3fn, (128, 128), 0.03),
    ("int8 by channel", torch.int8, None, 0.03),
)


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    itfs.register_transformers()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = " ".join(args.text.read_text(encoding="utf-8").split())
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    ids = tokenizer(text, truncation=True, max_length=args.tokens, return_tensors="pt").input_ids.to(device)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="bfloat16", experts_implementation="eager")
    model.to(device)
    weights = [
        (layer, name, getattr(layer, name))
        for layer in model.modules()
        if hasattr(layer, "has_gate")
        for name in ("gate_up_proj" if layer.has_gate else "up_proj", "down_proj")
    ]

    def perplexity() -> float:
        return model(ids, labels=ids, use_cache=False).loss.exp().item()

    eager = perplexity()
    print(f"{args.model} on {device}, {ids.numel()} tokens\n\n| Experts | Perplexity | Change | Limit |")
    print(f"|---|---|---|---|\n| eager, bf16 | {eager:.3f} | | |", flush=True)
    model.set_experts_implementation("itfs")
    within = True
    for label, dtype, block_shape, limit in VARIANTS:
        for layer, name, original in weights if dtype else ():
            q, scale = itfs.quantize(original, dtype, block_shape)
            setattr(layer, name, torch.nn.Parameter(q, requires_grad=False))
            layer.register_buffer(f"{name}_scale_inv", scale)
        ours = perplexity()
        print(f"| itfs, {label} | {ours:.3f} | {ours / eager - 1:+.2%} | {limit:.1%} |", flush=True)
        within &= abs(ours / eager - 1) <= limit
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
