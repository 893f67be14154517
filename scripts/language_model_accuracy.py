"""Measures ``compile_language_model`` against the float model, and against plain int8.

python -m torch_ethosu.scripts.language_model_accuracy examples/prose.txt

The file has one text on each line: those to calibrate on, an empty line, and those to evaluate on.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_ethosu


def perplexity(logits: Sequence[Tensor], texts: Sequence[Sequence[int]]) -> float:
    """Returns the perplexity of each text's tokens but the first, given the logits after each."""
    targets = torch.cat([torch.tensor(text[1:]) for text in texts])
    return float(F.cross_entropy(torch.cat([each[:-1] for each in logits]), targets).exp())


def float_logits(name: str, prefix: Sequence[int], texts: Sequence[Sequence[int]]) -> list[Tensor]:
    """Returns the Hugging Face model's own logits after each token of each text."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    with torch.no_grad():
        return [model(torch.tensor([[*prefix, *text]])).logits[0, len(prefix) :] for text in texts]


def measure(arguments: argparse.Namespace, plain: bool) -> None:
    """Compiles the model one way, and prints its cycles and its accuracy on the emulator."""
    parts = Path(arguments.texts).read_text(encoding="utf-8").split("\n\n")
    if len(parts) != 2:
        raise SystemExit(f"{arguments.texts} must have two parts, with an empty line between")
    calibration, evaluation = (part.splitlines() for part in parts)
    started = time.perf_counter()
    model = torch_ethosu.compile_language_model(
        arguments.model,
        arguments.context_length,
        calibration,
        arguments.target,
        memory_mode=arguments.memory_mode,
        plain_calibration=plain,
        progress=True,
    )
    print(f"{'Plain int8' if plain else 'Default'}: {time.perf_counter() - started:.0f} s")
    print(f"  {len(model.pte):,} bytes; {len(model.wide_layers)} layers read 16 bits")
    for name, report in model.compiled.report(accuracy="none").methods.items():
        print(f"  {name}: {report.cycles:,} cycles, {len(report.fallbacks)} CPU fallbacks")
    print(f"  {model.tokens_per_second:.1f} tokens per second", flush=True)

    room = model.context_length - len(model.prefix)
    texts = [model.tokenizer(x, add_special_tokens=False).input_ids[:room] for x in evaluation]
    got = [model.logits(text) for text in texts]
    want = float_logits(arguments.model, model.prefix, texts)
    agree = torch.cat(got).argmax(1) == torch.cat(want).argmax(1)
    print(f"  {agree.float().mean():.1%} of {len(agree)} next tokens agree")
    print(f"  perplexity {perplexity(got, texts):.2f}, in float {perplexity(want, texts):.2f}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("texts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context-length", type=int, default=128)
    parser.add_argument("--target", default="ethos-u85-256")
    parser.add_argument("--memory-mode")
    parser.add_argument("--only", choices=("default", "plain"))
    arguments = parser.parse_args(argv)
    for way in [arguments.only] if arguments.only else ["default", "plain"]:
        measure(arguments, plain=way == "plain")


if __name__ == "__main__":
    main()
