"""A model's perplexity on a page of text: eager transformers, then itfs in bf16, FP8 and int8.

    python benchmarks/perplexity.py TEXT_FILE [--model ID] [--tokens 1024]

Exits with 1 if a result is further from eager's than its limit.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import itfs

VARIANTS = (  # name, format, block shape, limit
    ("bf16", None, None, 0.005),
    ("FP8 by channel", "fp8", None, 0.03),
    ("FP8 by 128 x 128 block", "fp8", (128, 128), 0.03),
    ("int8 by channel", "int8", None, 0.03),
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

    def perplexity(implementation: str, format: str | None = None, block_shape: Any = None) -> float:
        options = {"dtype": "bfloat16", "experts_implementation": implementation}
        model = AutoModelForCausalLM.from_pretrained(args.model, **options).to(device)
        if format:
            itfs.quantize_experts(model, format, block_shape)
        return model(ids, labels=ids, use_cache=False).loss.exp().item()

    eager = perplexity("eager")
    print(f"{args.model} on {device}, {ids.numel()} tokens\n\n| Experts | Perplexity | Change | Limit |")
    print(f"|---|---|---|---|\n| eager, bf16 | {eager:.3f} | | |", flush=True)
    within = True
    for label, format, block_shape, limit in VARIANTS:
        ours = perplexity("itfs", format, block_shape)
        print(f"| itfs, {label} | {ours:.3f} | {ours / eager - 1:+.2%} | {limit:.1%} |", flush=True)
        within &= abs(ours / eager - 1) <= limit
    return 0 if within else 1


if __name__ == "__main__":
    sys.exit(main())
