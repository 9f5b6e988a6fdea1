"""Judges an engine's greedy tokens and logprobs against transformers in float32."""

import torch

PROMPTS = [list(range(11, 30)), [2, 7, 1, 8, 2, 8]]
STEPS = 6
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TOLERANCE = 0.15


def errors(model, prompts, steps):
    """The largest error of a logprob, and the most by which a chosen token trails the model's likeliest.

    `steps` has, for each prompt, the (token, logprob) pairs that the engine generated.
    """
    error = shortfall = 0.0
    for prompt, pairs in zip(prompts, steps, strict=True):
        tokens = [token for token, _ in pairs]
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :]
        for row, (token, logprob) in zip(logits.log_softmax(-1), pairs, strict=True):
            error = max(abs(row[token].item() - logprob), error)
            shortfall = max((row.max() - row[token]).item(), shortfall)
    return error, shortfall


def check(model, prompts, steps, tolerance=TOLERANCE):
    """Every token must be the model's likeliest, or tie with it to within the error of a logprob."""
    assert all(logprob <= 0 for pairs in steps for _, logprob in pairs), f"not logprobs: {steps}"
    error, shortfall = errors(model, prompts, steps)
    print(f"largest logprob error {error:.4f}, largest shortfall of a token {shortfall:.4f}")
    assert error < tolerance, f"a logprob is off by {error:.3f}"
    assert shortfall < tolerance, f"a token trails the likeliest by {shortfall:.3f}"
