"""Compiles SmolLM2-135M-Instruct for an Ethos-U85, and answers questions on the emulator.

python examples/generate_text.py "What is the capital of France?"

It needs ``transformers``, downloads 270 MB, and takes some minutes.
"""

import argparse
from pathlib import Path

import torch_ethosu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("questions", nargs="*", default=["Why is the sky blue?"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context-length", type=int, default=128)
    parser.add_argument("--max-new-tokens", type=int, default=48)
    parser.add_argument("--memory-mode", default="Dedicated_Sram", help="this one has DRAM")
    parser.add_argument("-o", "--output", help="where to save the .pte")
    arguments = parser.parse_args()

    texts = Path(__file__).with_name("prose.txt").read_text(encoding="utf-8").splitlines()
    model = torch_ethosu.compile_language_model(
        arguments.model,
        arguments.context_length,
        calibration=texts[:16],
        target="ethos-u85-256",
        system_prompt="You are a helpful assistant.",
        memory_mode=arguments.memory_mode,
        progress=True,
    )
    if arguments.output:
        model.save(arguments.output)
    for question in arguments.questions:
        print(f"> {question}\n{model.generate(question, arguments.max_new_tokens)}\n")
    print(f"About {model.tokens_per_second:.1f} tokens per second, by Vela's estimate.")


if __name__ == "__main__":
    main()
