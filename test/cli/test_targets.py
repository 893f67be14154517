"""Chips and Cortex-M kernels on the command line."""

import json

import pytest

from torch_ethosu.runtime.summary import summarize
from torch_ethosu.scripts.cli.arguments import parse


def test_targets_lists_each_chip_with_its_source_and_leaves_unknown_figures_unknown(cli):
    chips = {chip["name"]: chip for chip in json.loads(cli("targets", "--json"))["chips"]}
    himax, nuvoton = chips["himax-we2"], chips["nuvoton-m55m1"]
    assert (himax["macs"], himax["clock_hz"], himax["sram_banks"]) == (64, 400e6, None)
    assert (nuvoton["sram_banks"], nuvoton["flash"]) == ([1344 * 1024], 2 << 20)
    text = cli("targets")
    assert all(name in text and chip["source"] in text for name, chip in chips.items())
    assert "u55-?" in text and "u85-2048" in text


def test_a_chip_is_a_target_and_inspect_says_what_the_firmware_needs(cli, project):
    words = "-t", "himax-we2", "-o", "net.pte", "--calibration", project.samples
    printed = cli("compile", project.source, *words, "--cortex-m-kernels")
    assert "at 400 MHz" in printed and "no figure for the SRAM and Flash of himax-we2" in printed
    summary = summarize("net.pte")
    assert summary.targets == ["ethos-u55-64"] and summary.inputs[0].scale
    text, content = cli("inspect", "net.pte"), json.loads(cli("inspect", "net.pte", "--json"))
    assert "1.0 or later" in text and content["oldest_executorch"] == "1.0"
    pair = ["cortex_m::dequantize_per_tensor.out", "cortex_m::quantize_per_tensor.out"]
    assert content["operators"] == pair == text.split("registers")[1].split()[:2]


@pytest.mark.parametrize(
    ("words", "chosen"),
    [
        ("compile net.py", False),
        ("compile net.py --cortex-m-kernels", True),
        ("compile net.py --delegate --quantize", True),
        ("--model_name=net.py", True),
        ("-m net.py --no-cortex-m-kernels", False),
    ],
)
def test_only_aot_arm_compilers_flags_choose_the_cortex_m_kernels_by_default(words, chosen):
    assert parse(words.split()).cortex_m_kernels is chosen
