"""The report's totals, its answer to "does it fit", and its list of the CPU's steps."""

import json
from dataclasses import replace

import pytest
import torch
from helpers import Fn
from torch import nn

import torch_ethosu as te
from torch_ethosu._report import fit
from torch_ethosu.backends.vela.chips import find_target, load_system
from torch_ethosu.runtime.codegen import library_sizes
from torch_ethosu.runtime.summary import CpuStep, summarize

SMALL_CHIP = "synaptics-srw1500:u55-128"  # 300 KiB


def streaming():
    def forward(m, x):
        y = m.layer(x) + m.memory
        m.memory.copy_(y)
        return y

    return Fn(forward, layer=nn.Linear(16, 40), memory=torch.zeros(1, 40))


@pytest.fixture(scope="module")
def compiled():
    x = torch.randn(8, 16)
    return te.compile(streaming(), x[:1], "renesas-ra8p1", calibration=x)


def parts(total):
    return {part.name: part.size for part in total.parts}


def test_the_totals_hold_scratch_planned_memory_state_and_code(compiled):
    report, summary = compiled.report(accuracy="none"), summarize(compiled.pte)
    sram, flash = report.totals
    assert (report.chip, report.target, report.fits) == ("renesas-ra8p1", "ethos-u55-256", True)
    assert (sram.capacity, flash.capacity) == (1664 * 1024, 1024 * 1024)
    assert parts(sram)["state"] == report.memory.state and report.memory.state in (40, 80)
    assert sram.size == sum(parts(sram).values()) == summary.scratch + sum(summary.planned_arenas)
    assert flash.size == len(compiled.pte) + report.memory.code and not flash.uncounted
    assert report.memory.code > 40_000  # the core, the delegate, the quantize pair and copy_
    assert te.Report.from_json(report.to_json()) == report
    assert json.loads(report.to_json())["fits"] is True
    for form in (str(report), report.to_html()):
        assert "of 1.62 MiB" in form and ", state " in form and "yes, on renesas-ra8p1" in form


def test_the_c_library_has_totals_of_its_own(compiled):
    report, sizes = compiled.report(accuracy="none"), library_sizes(compiled.pte)
    sram, flash = report.library_totals
    assert (sram.size, sram.fits) == (sizes.arena, True) and "C library" in str(report)
    assert sizes.constants + sizes.code < flash.size < report.totals[1].size


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
def test_a_fallback_is_a_step_and_its_kernel_is_not_counted():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)).eval(), torch.randn(2, 8)
    report = te.compile(model, x, calibration=x, keep_on_cpu=["1"]).report(accuracy="none")
    assert CpuStep("aten::_softmax.out", 64) in report.cpu_steps
    assert report.totals[-1].uncounted == ["aten::_softmax.out"] and "1 more kernel" in str(report)
    assert (report.chip, report.fits, report.totals[0].capacity) == (None, None, None)


def test_every_cpu_step_is_listed(compiled):
    report = compiled.report(accuracy="none")
    copies = [step for step in report.cpu_steps if "scratch" in step.operator]
    state = report.memory.state
    assert sorted(step.size for step in copies if "to" in step.operator) == [16, state]
    assert CpuStep("copy from scratch", state) in copies
    assert [step for step in report.cpu_steps if step not in copies] == [
        CpuStep("quantized_decomposed::quantize_per_tensor.out", 16),
        CpuStep("quantized_decomposed::dequantize_per_tensor.out", 160),
        CpuStep("aten::copy_", state),
    ]
    for form in (str(report), report.to_html()):
        assert all(step.operator in form for step in report.cpu_steps)


def totals_for(compiled, target, memory_mode=None, **sizes):
    _, chip, config = load_system(target, None, memory_mode)
    summary = replace(summarize(compiled.pte), **sizes)
    found = fit.totals(summary, fit.memory_of(summary, config, 0), config, chip)
    return {total.memory: total for total in found}, fit.verdict(found)


def test_the_memory_mode_says_what_counts_where(compiled):
    in_sram, verdict = totals_for(compiled, "u85-256", "Sram_Only")
    assert parts(in_sram["SRAM"])["program"] == len(compiled.pte) and verdict is None
    cached, _ = totals_for(compiled, "nxp-imx93", fast_scratch=1000)
    assert parts(cached["SRAM"]) == {"fast scratch": 1000} and cached["SRAM"].fits
    assert list(parts(cached["DRAM"])) == ["scratch", "planned memory", "program"]
    assert cached["DRAM"].capacity is None


def test_one_memory_that_is_too_small_decides(compiled):
    assert totals_for(compiled, SMALL_CHIP)[1] is None  # its flash is not known
    assert totals_for(compiled, SMALL_CHIP, scratch=300 * 1024)[1] is False
    assert totals_for(compiled, "renesas-ra8p1", file_size=1020 * 1024)[1] is False


@pytest.mark.parametrize(
    ("scratch", "planned", "fits"),
    [(4, 2.5, True), (1, 3, True), (3, 3, False), (4.5, 0.5, False), (0.5, 4.5, False)],
)
def test_nothing_spans_two_banks(compiled, scratch, planned, fits):
    assert find_target("alif-ensemble-hp")[1].sram == (4 << 20, 5 << 19)
    sizes = {"scratch": int(scratch * 2**20), "planned_arenas": [int(planned * 2**20)]}
    assert totals_for(compiled, "alif-ensemble-hp", **sizes)[0]["SRAM"].fits is fits


def wide_in_the_middle(side):
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 1, 3, padding=1)
    return nn.Sequential(*layers).eval(), torch.randn(1, 3, side, side)


@pytest.mark.slow
def test_scratch_shrinks_to_what_the_planned_memory_leaves(tmp_path):
    model, x = wide_in_the_middle(72)
    # A limit keeps the fastest schedule, where the default looks for a leaner one.
    options = {"calibration": x, "sram_limit": 1 << 20}
    unbounded = te.compile(model, x, "u55-128", **options).report(accuracy="none")
    assert unbounded.memory.scratch < 300 * 1024 < unbounded.totals[0].size
    spec = te.EthosUCompileSpec(SMALL_CHIP, sram_limit=1 << 20)
    compiled = te.compile(model, x, spec.dump_intermediate_artifacts_to(tmp_path), calibration=x)
    report = compiled.report()
    assert report.totals[0].fits and report.accuracy.outputs[0].sqnr_db > 25
    assert len(list(tmp_path.glob("*.tosa"))) == 1


def test_a_program_that_cannot_fit_is_still_made_and_the_report_says_why():
    x = torch.randn(1, 80_000)
    report = te.compile(Fn(torch.tanh), x, SMALL_CHIP, calibration=x).report(accuracy="none")
    assert report.fits is False and "no, not on synaptics-srw1500" in str(report)
    (warning,) = report.warnings
    assert "does not fit the SRAM" in warning and "planned memory: try int8" in warning
