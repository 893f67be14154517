"""The Corstone firmware, cross-compiled and run on QEMU."""

from __future__ import annotations

import os
import shutil
import struct
import subprocess
from pathlib import Path

import handmade
import pytest
import torch
from keyword_spotter import compile_with, keyword_spotter, sqnr_db

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu.runtime import codegen, images, program
from torch_ethosu.runtime.simulators import Qemu

MISSING = [t for t in ("arm-none-eabi-g++", "cmake", "qemu-system-arm") if not shutil.which(t)]
pytestmark = pytest.mark.skipif(
    bool(MISSING) and not os.environ.get("CI"), reason=f"not installed: {', '.join(MISSING)}"
)

X = torch.arange(-24, 24, dtype=torch.int8)
INPUT = X.numpy().tobytes()


@pytest.fixture(params=["library", "payload"])
def each_job(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> None:
    """Runs a test on a generated library, and on the firmware for a program that has none."""
    monkeypatch.setattr(program, "has_cross_compiler", lambda: request.param == "library")


def result_of(folder: Path, files: dict[str, bytes], board: str = "qemu") -> str:
    for name, data in files.items():
        (folder / name).write_bytes(data)
    Qemu(timeout=60).run(images.payload_image(board).read_bytes(), folder)
    return (folder / "result.txt").read_text()


@pytest.mark.parametrize(
    "target", ["ethos-u55-128", pytest.param("ethos-u85-256", marks=pytest.mark.slow)]
)
def test_a_keyword_spotter_gives_the_hosts_bytes(target: str) -> None:
    model, x = keyword_spotter()
    pte = compile_with(torch_ethosu, model, x, target)
    (on_host,), (on_qemu,) = runtime.run(pte, [x]), runtime.run(pte, [x], on="qemu")
    assert sqnr_db(model(x), on_host) > 20
    assert torch.equal(on_qemu, on_host)


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
def test_a_program_without_a_library_runs_its_delegates_there() -> None:
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(2, 4)
    pte = torch_ethosu.compile(model, x, calibration=x, keep_on_cpu=["1"]).pte
    loaded = runtime.load(pte, "qemu")
    assert "aten::tanh.out" in str(loaded.library_refusal)
    assert torch.equal(loaded(x)[0], runtime.run(pte, [x])[0])


@pytest.mark.parametrize(
    ("offset", "specs"),
    [(384 << 10, {}), (3 << 20, {"fast_scratch_size": b"4000000"})],
    ids=["unrecorded", "larger than SRAM"],
)
@pytest.mark.usefixtures("each_job")
def test_fast_scratch(offset: int, specs: dict[str, bytes]) -> None:
    loaded = runtime.load(handmade.pte(handmade.via_fast_scratch(offset), specs=specs), "qemu")
    assert torch.equal(loaded(X)[0], X)
    assert loaded.cycles is None


@pytest.mark.usefixtures("each_job")
def test_scratch_that_is_larger_than_sram(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "a, b").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "a, b"))
    pte = handmade.pte(handmade.payload(scratch_size=3 << 20))
    assert torch.equal(runtime.run(pte, [X], on="qemu")[0], X)


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("out of bounds", handmade.payload(scratch_size=368)),
        ("wrong input size", handmade.payload(inputs=[(47, 1, 0)])),
        ("wrong output size", handmade.payload(outputs=[(47, 1, 0)])),
        ("wrong NPU", handmade.payload(config=handmade.U55 | 0x10)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("each_job")
def test_a_failure_reads_as_on_the_host(cause: str, data: bytes) -> None:
    for on in ("emulator", "qemu"):
        with pytest.raises(runtime.ExecutionError) as raised:
            runtime.run(handmade.pte(data), [X], on=on)
        assert raised.value.cause == cause


@pytest.mark.parametrize(
    ("result", "changes"),
    [
        ("truncated payload", {"payload.bin": handmade.payload()[:-1]}),
        ("corrupt payload", {"payload.bin": b"junk" * 20}),
        ("scratch too small", {"payload.bin": handmade.payload(scratch_size=0x7FFFFFF0)}),
        ("fast scratch too small", {"fast_scratch_size.bin": struct.pack("<I", 0xFFFFFFFF)}),
        ("firmware fault", {"fast_scratch_size.bin": b"12"}),
        ("firmware fault", {"payload.bin": handmade.payload(inputs=[(48, 1, 0)] * 2)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_leave_no_output(tmp_path: Path, result: str, changes: dict[str, bytes]) -> None:
    files = {"payload.bin": handmade.payload(), "input0.bin": INPUT} | changes
    assert result_of(tmp_path, files).startswith(f"result={result}\n")
    assert not (tmp_path / "output0.bin").exists()


def test_the_fvp_image_boots_and_misses_its_npu(tmp_path: Path) -> None:
    """QEMU's board is a Corstone-300 with nothing at the NPU's address."""
    files = {"payload.bin": handmade.payload(), "input0.bin": INPUT}
    assert result_of(tmp_path, files, "corstone300").startswith("result=no NPU\n")
    library = codegen.generate(handmade.pte(handmade.payload()))
    Qemu(timeout=60).run(images.library_image("corstone300", library), tmp_path)
    assert (tmp_path / "result.txt").read_text().startswith("result=no NPU\n")


def test_a_cpu_fault_ends_the_run_with_its_address(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    image = images.payload_image("qemu")
    symbols = subprocess.check_output(["arm-none-eabi-nm", image], text=True).splitlines()
    address = next(int(line[:8], 16) for line in symbols if line.endswith(" ethosu_init"))
    elf = bytearray(image.read_bytes())
    (program_headers,) = struct.unpack_from("<I", elf, 28)
    code_offset, code_address = struct.unpack_from("<II", elf, program_headers + 4)
    struct.pack_into("<H", elf, address - code_address + code_offset, 0xDE00)  # UDF
    (tmp_path / "broken.elf").write_bytes(elf)
    monkeypatch.setattr(images, "payload_image", lambda board: tmp_path / "broken.elf")
    monkeypatch.setattr(program, "has_cross_compiler", lambda: False)
    with pytest.raises(runtime.SimulatorError, match=f"exception 3 at {address:#010x}"):
        runtime.run(handmade.pte(handmade.payload()), [X], on="qemu")


@pytest.mark.slow
def test_a_library_links_for_the_corstone_320() -> None:
    library = codegen.generate(handmade.pte(handmade.payload(config=handmade.U85)))
    (entry,) = struct.unpack_from("<I", images.library_image("corstone320", library), 24)
    assert entry >> 24 == 0x11  # its boot ROM


def test_position_independent_code_boots(tmp_path: Path) -> None:
    """ExecuTorch passes -fPIC on to what links it, and has guarded local statics."""
    corstone = Path(images.__file__).resolve().parent / "corstone"
    (tmp_path / "job.cpp").write_text("""
        #include "runtime/corstone/board.h"
        #include "runtime/corstone/record.h"
        const char* result = "ok";
        extern "C" void ethosu_irq_handler(ethosu_driver*) {}
        extern "C" char __exidx_start[], __exidx_end[];
        void torch_ethosu::corstone::run_job() {
          const volatile auto size = __exidx_end - __exidx_start;
          finish({size >= 0 ? result : "no"});
        }
    """)
    sources = [corstone / f"{name}.cpp" for name in ("startup", "record", "semihosting")]
    command = ["arm-none-eabi-g++", *images.CPU_FLAGS, "-std=c++17", "-fPIC", "-fno-exceptions"]
    command += ["-DCORSTONE=300", "-I", corstone.parent.parent, "-nostartfiles"]
    command += ["-T", corstone / "corstone300.ld", "-T", corstone / "sections.ld"]
    subprocess.run([*command, *sources, "job.cpp", "-o", "pic.elf"], cwd=tmp_path, check=True)
    Qemu(timeout=60).run((tmp_path / "pic.elf").read_bytes(), tmp_path)
    assert (tmp_path / "result.txt").read_text().startswith("result=ok\n")
