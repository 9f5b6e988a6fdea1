"""Times decode and prefill of a Qwen3-30B-A3B-shaped model with each experts implementation.

    python benchmarks/transformers_model.py [--layers 4] [--small]

The weights are random. Implementations take turns, so a drifting clock or host hits all alike.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

import itfs

SHAPE = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "vocab_size": 151936}
SMALL_SHAPE = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 16, "vocab_size": 512}
CONTEXT = 128  # tokens in the cache during decode
ROUNDS = 5
SECONDS_A_TURN = 0.04


def make_model(shape: dict, layers: int, device: torch.device):
    config = Qwen3MoeConfig(
        **shape,
        num_hidden_layers=layers,
        num_experts_per_tok=8,
        norm_topk_prob=True,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
    )
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation="eager")
    # At the default size, attention's output swamps the embeddings and all tokens pick the same experts.
    torch.nn.init.normal_(model.get_input_embeddings().weight)
    return model.eval()


def random_tokens(model, batch: int, length: int) -> torch.Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=model.device)


def prefill(model, length: int) -> Callable[[], torch.Tensor]:
    prompt = random_tokens(model, 1, length)
    return lambda: model(prompt, use_cache=True, logits_to_keep=1).logits


def decode(model, batch: int) -> Callable[[], torch.Tensor]:
    model.set_experts_implementation("eager")
    cache = model(random_tokens(model, batch, CONTEXT), use_cache=True, logits_to_keep=1).past_key_values
    token = random_tokens(model, batch, 1)

    def step() -> torch.Tensor:
        try:
            return model(token, past_key_values=cache, use_cache=True).logits
        finally:
            for layer in cache.layers:
                layer.keys, layer.values = layer.keys[:, :, :CONTEXT], layer.values[:, :, :CONTEXT]

    return step


def time_turn(step: Callable[[], torch.Tensor]) -> list[float]:
    times: list[float] = []
    while sum(times) < SECONDS_A_TURN:
        start = time.perf_counter()
        step()[0, 0, 0].item()  # waits for the device, as sampling a token does
        times.append(time.perf_counter() - start)
    return times


def compare(model, step: Callable[[], torch.Tensor], names: list[str], failures: dict) -> dict[str, str]:
    """One row of the table. An implementation that raises is left out of it, and the rest go on."""
    logits, times = {}, {}
    for name in names:
        try:
            model.set_experts_implementation(name)
            logits[name], times[name] = step().float().cpu(), []
        except Exception as error:
            failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    for _ in range(ROUNDS):
        for name in times:
            model.set_experts_implementation(name)
            times[name] += time_turn(step)

    medians = {name: statistics.median(samples) for name, samples in times.items()}
    row = {name: f"{medians[name] * 1e3:.2f}" if name in medians else "did not run" for name in names}
    if "itfs" in medians and "eager" in medians:
        row["speed-up"] = f"{min(t for name, t in medians.items() if name != 'itfs') / medians['itfs']:.2f}"
        row["logits vs eager"] = f"{(logits['itfs'] - logits['eager']).norm() / logits['eager'].norm():.1%}"
    return row


@torch.inference_mode()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--small", action="store_true", help="a toy shape, to try the script on a CPU")
    args = parser.parse_args()

    itfs.register_transformers()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = make_model(SMALL_SHAPE if args.small else SHAPE, args.layers, device)
    names = ["eager", *(name for name in ALL_EXPERTS_FUNCTIONS if name != "itfs"), "itfs"]
    workloads = [(f"decode, batch {batch}", decode, batch) for batch in ((2,) if args.small else (1, 8, 64))]
    workloads += [(f"prefill, {n} tokens", prefill, n) for n in ((32,) if args.small else (512, 4096))]

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}, ", end="")
    print(f"{args.layers} layers; median ms a forward pass; speed-up is over the fastest other\n")
    columns = [*names, "speed-up", "logits vs eager"]
    print("| |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    failures: dict[str, str] = {}
    for label, make_step, size in workloads:
        row = compare(model, make_step(model, size), names, failures)
        print(f"| {label} |", " | ".join(row.get(column, "") for column in columns), "|", flush=True)
    for name, reason in failures.items():
        print(f"\n{name} did not run: {reason}")
    return int("itfs" in failures)


if __name__ == "__main__":
    sys.exit(main())
