"""Chips as targets, and vendors' ini files."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from ethosu.vela import vela as vela_command
from executorch.exir.backend.compile_spec_schema import CompileSpec

import torch_ethosu as te
from torch_ethosu.backends import tosa
from torch_ethosu.backends.compile_spec import delegate_specs_of, settings_of
from torch_ethosu.backends.settings import Settings
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.chips import CHIPS
from torch_ethosu.passes.ir import DType, Graph, build, ops
from torch_ethosu.runtime.pte import read_pte

_BESIDE_CHECKOUT = Path(__file__).resolve().parents[3] / "shared" / "vendor-ini"
VENDORS = Path(os.environ.get("TORCH_ETHOSU_VENDOR_INI", _BESIDE_CHECKOUT))
needs_vendors = pytest.mark.skipif(
    not VENDORS.is_dir(),
    reason=f"no vendors' ini files in {VENDORS}; set TORCH_ETHOSU_VENDOR_INI to their folder",
)
SYSTEM = """
[System_Config.Mine]
core_clock=123e6
axi0_port=Sram
axi1_port=OffChipFlash
Sram_clock_scale=1.0
OffChipFlash_clock_scale=0.05
"""
MODE = "[Memory_Mode.Own]\nconst_mem_area=Axi1\narena_mem_area=Axi0\ncache_mem_area=Axi0\n"
# What release 4db87d2 stores for EthosUCompileSpec("ethos-u55-128").
RELEASED_SPEC = (
    b'{"version":1,"target":{"family":"u55","macs":128},"vela":{"target":{"family":"u55","macs":'
    b'128},"ini":"Arm/vela.ini","system_config":"Ethos_U55_High_End_Embedded","memory_mode":"Sha'
    b'red_Sram","system":{"core_clock":"500000000","axi0_port":"Sram","axi1_port":"OffChipFlash"'
    b',"Sram_clock_scale":"1","Sram_burst_length":"32","Sram_read_latency":"32","Sram_write_late'
    b'ncy":"32","Sram_max_reads":"4","Sram_max_writes":"4","OffChipFlash_clock_scale":"0.125","O'
    b'ffChipFlash_burst_length":"128","OffChipFlash_read_latency":"64","OffChipFlash_write_laten'
    b'cy":"0","OffChipFlash_max_reads":"2","OffChipFlash_max_writes":"0"},"memory":{"const_mem_a'
    b'rea":"Axi1","arena_mem_area":"Axi0","cache_mem_area":"Axi0"},"options":{}},"optimize":"spe'
    b'ed","sram_limit":null,"weight_bits":8,"self_check":true}'
)


@pytest.fixture(scope="module")
def flatbuffer():
    x = ops.INPUT(shape=(1, 14, 14, 32), dtype=DType.INT8)
    weights = np.random.default_rng(0).integers(-127, 128, (64, 3, 3, 32))
    y = build.rescale(build.accumulate(x, weights), DType.INT8, 1e-3)
    return tosa.serialize(Graph((x,), (y,)))


def stream_of(spec, flatbuffer):
    return vela.compile_tosa(flatbuffer, settings_of(spec).vela)


def assert_velas_command_agrees(flags, file, commands, weights):
    vela_command.main([*flags, "--output-format=raw", f"--output-dir={file.parent}", str(file)])
    with np.load(file.with_name(f"{file.stem}_vela.npz")) as raw:
        assert commands(raw["cmd_data"].tobytes()) and weights(raw["weight_data"].tobytes())


def assert_flags_reproduce(spec, flatbuffer, folder):
    stream = stream_of(spec, flatbuffer)
    (file := folder / "net.tosa").write_bytes(flatbuffer)
    same = stream.commands.__eq__, stream.weights.__eq__
    assert_velas_command_agrees(spec.compiler_flags, file, *same)


def ini_file(folder, text):
    (path := folder / "vendor.ini").write_text(text)
    return path


@pytest.mark.parametrize("chip", CHIPS, ids=lambda chip: chip.name)
def test_each_chips_flags_give_the_same_stream_from_velas_command(chip, flatbuffer, tmp_path):
    spec = te.EthosUCompileSpec(chip.name if chip.macs else f"{chip.name}:u55-128")
    assert spec.target == f"ethos-{chip.family}-{chip.macs or 128}"
    assert_flags_reproduce(spec, flatbuffer, tmp_path)


def test_a_chips_program_runs_holds_no_local_path_and_can_be_reproduced(tmp_path):
    model, x = torch.nn.Linear(16, 8).eval(), torch.randn(32, 16)
    spec = te.EthosUCompileSpec("Himax_WE2").dump_intermediate_artifacts_to(tmp_path)
    compiled = te.compile(model, x[:1], spec, calibration=x)
    torch.testing.assert_close(compiled(x[:1] / 2), model(x[:1] / 2), atol=0.05, rtol=0)
    (delegate,) = read_pte(compiled.pte).method().delegates
    assert str(delegate.payload.npu) == "ethos-u55-64"
    stored = delegate.compile_specs["torch_ethosu"]
    assert not os.path.isabs(json.loads(stored)["vela"]["ini"])
    # The C++ delegate finds the memory mode by this text.
    assert b'"const_mem_area":"Axi1"' in stored and b'"arena_mem_area":"Axi0"' in stored
    flags = shlex.split((tmp_path / "delegate0.flags").read_text())
    inside = delegate.data.__contains__
    assert_velas_command_agrees(flags, tmp_path / "delegate0.tosa", inside, inside)


def test_the_released_compile_spec_decodes_and_is_still_the_default():
    spec = te.EthosUCompileSpec("ethos-u55-128")
    assert Settings.decode([CompileSpec("torch_ethosu", RELEASED_SPEC)]) == settings_of(spec)
    assert [each.value for each in delegate_specs_of(spec)] == [b"ethos-u55-128", RELEASED_SPEC]


def test_a_chips_settings_survive_being_stored():
    spec = te.EthosUCompileSpec("nuvoton-m55m1")
    assert Settings.decode(delegate_specs_of(spec)) == settings_of(spec)
    assert settings_of(spec).sram_budget == 1344 * 1024


def test_a_chip_takes_another_memory_mode_ini_or_simulated_npu(tmp_path):
    assert te.EthosUCompileSpec("corstone-300:u55-256").target == "ethos-u55-256"
    in_sram = te.EthosUCompileSpec("renesas-ra8p1", memory_mode="Sram_Only")
    assert settings_of(in_sram).vela.memory_of("const") == "Sram"
    own = te.EthosUCompileSpec("himax-we2", config_ini=ini_file(tmp_path, SYSTEM + MODE))
    assert (own.target, settings_of(own).vela.clock_hz) == ("ethos-u55-64", 123e6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["himax"], "unknown target 'himax'.*ethos-u55-128.*himax-we2"),
        (["synaptics-srw1500"], "is not known.*synaptics-srw1500:u55-128"),
        (["himax-we2:u55-128"], "himax-we2 has no ethos-u55-128"),
        (["corstone-300:u85-256"], "corstone-300 has no ethos-u85-256"),
        (["himax-we2", "Renesas_RA8P1"], "himax-we2 sets the system config"),
        (["himax-we2", None, "Dedicated_Sram_384KB"], "activations in OffChipFlash"),
    ],
)
def test_a_target_that_cannot_be_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        te.EthosUCompileSpec(*arguments)


@pytest.mark.parametrize(("text", "mode"), [(SYSTEM + MODE, "Own"), (SYSTEM, "Shared_Sram")])
def test_an_ini_with_one_system_config_needs_no_names(
    text, mode, flatbuffer, tmp_path, monkeypatch
):
    (folder := tmp_path / "vendor").mkdir()
    ini_file(folder, text)
    monkeypatch.chdir(tmp_path)  # Vela's command looks for FOLDER/FILE among its own files
    spec = te.EthosUCompileSpec("u55-128", config_ini="vendor/vendor.ini")
    assert {"--system-config=Mine", f"--memory-mode={mode}"} <= set(spec.compiler_flags)
    assert Settings.decode(delegate_specs_of(spec)) == settings_of(spec)
    assert_flags_reproduce(spec, flatbuffer, tmp_path)


def test_an_ini_with_a_choice_asks_for_a_name(tmp_path):
    path = ini_file(tmp_path, SYSTEM + SYSTEM.replace("Mine", "Other") + MODE)
    with pytest.raises(ValueError, match=r"name a system config.*Mine, Other"):
        te.EthosUCompileSpec("u55-128", config_ini=path)


@pytest.mark.parametrize(
    ("settings", "agrees", "disagrees"),
    [("macs=256", "u55-256", "u55-128"), ("macs=256\ncores=2", "u65-512", "u65-256")],
)
def test_an_architecture_section_must_agree_with_the_target(settings, agrees, disagrees, tmp_path):
    path = ini_file(tmp_path, f"[architecture]\n{settings}\n{SYSTEM}{MODE}")
    assert te.EthosUCompileSpec(agrees, config_ini=path).target == f"ethos-{agrees}"
    with pytest.raises(ValueError, match=rf"\[architecture\].*ethos-{disagrees}"):
        te.EthosUCompileSpec(disagrees, config_ini=path)


@needs_vendors
@pytest.mark.parametrize(
    ("file", "npu", "system_config", "chip"),
    [
        ("arm_mlek", "u55-128", None, None),
        ("nxp_imx93", "u65-256", "Ethos_U65_Embedded", None),
        ("arm_mlek", "u65-256", None, "nxp-imx93"),
        ("arm_mlek", "u85-256", "Ethos_U85_SYS_DRAM_Low", None),
        ("himax_we2", "u55-64", None, "himax-we2"),
        ("nuvoton_m55m1", "u55-256", None, "nuvoton-m55m1"),
        ("nxp_imx93", "u65-256", None, "nxp-imx93"),
        ("openmv_ae3", "u55-256", "RTSS_HP_SRAM_MRAM", "alif-ensemble-hp"),
        ("openmv_ae3", "u55-256", "RTSS_HP_SRAM_OSPI", "alif-ensemble-hp-ospi"),
        ("openmv_ae3", "u55-128", "RTSS_HE_SRAM_MRAM", "alif-ensemble-he"),
        ("renesas_ra8p1", "u55-256", None, "renesas-ra8p1"),
        (
            "synaptics_sr100",
            "u55-128",
            "sr100_npu_400MHz_tensor_vmem_weights_flash100MHz",
            "synaptics-sr100",
        ),
        (
            "synaptics_srw1500",
            "u55-128",
            "srw1500_npu_200MHz_tensor_vmem_weights_flash100MHz",
            "synaptics-srw1500:u55-128",
        ),
    ],
)
def test_a_vendors_file_works_and_agrees_with_its_chip(
    file, npu, system_config, chip, flatbuffer, tmp_path
):
    spec = te.EthosUCompileSpec(npu, system_config, config_ini=VENDORS / f"{file}.ini")
    assert_flags_reproduce(spec, flatbuffer, tmp_path)
    if chip:
        ours = te.EthosUCompileSpec(chip)
        assert settings_of(ours).vela.system.items() <= settings_of(spec).vela.system.items()
        assert stream_of(ours, flatbuffer) == stream_of(spec, flatbuffer)
