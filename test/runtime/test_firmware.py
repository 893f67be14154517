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
from torch_ethosu.runtime import firmware
from torch_ethosu.runtime.firmware import firmware_image
from torch_ethosu.runtime.payload import Npu
from torch_ethosu.runtime.simulators import Qemu

MISSING = [t for t in ("arm-none-eabi-g++", "cmake", "qemu-system-arm") if not shutil.which(t)]
pytestmark = pytest.mark.skipif(
    bool(MISSING) and not os.environ.get("CI"), reason=f"not installed: {', '.join(MISSING)}"
)

X = torch.arange(-24, 24, dtype=torch.int8)
INPUT = X.numpy().tobytes()


def result_of(folder: Path, files: dict[str, bytes], board: str = "qemu") -> str:
    for name, data in files.items():
        (folder / name).write_bytes(data)
    Qemu(Npu("u55", 128), timeout=60).run(firmware_image(board), folder)
    return (folder / "result.txt").read_text()


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_a_keyword_spotter_gives_the_hosts_bytes(target: str) -> None:
    model, x = keyword_spotter()
    pte = compile_with(torch_ethosu, model, x, target)
    (on_host,), (on_qemu,) = runtime.run(pte, [x]), runtime.run(pte, [x], on="qemu")
    assert sqnr_db(model(x), on_host) > 20
    assert torch.equal(on_qemu, on_host)


@pytest.mark.parametrize(
    ("offset", "specs"),
    [(384 << 10, {}), (3 << 20, {"fast_scratch_size": b"4000000"})],
    ids=["unrecorded", "larger than SRAM"],
)
def test_fast_scratch(offset: int, specs: dict[str, bytes]) -> None:
    program = runtime.load(handmade.pte(handmade.via_fast_scratch(offset), specs=specs), "qemu")
    assert torch.equal(program(X)[0], X)
    assert program.cycles is None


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


def test_a_cpu_fault_ends_the_run_with_its_address(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    image = firmware_image("qemu")
    symbols = subprocess.check_output(["arm-none-eabi-nm", image], text=True).splitlines()
    address = next(int(line[:8], 16) for line in symbols if line.endswith(" ethosu_init"))
    elf = bytearray(image.read_bytes())
    (program_headers,) = struct.unpack_from("<I", elf, 28)
    code_offset, code_address = struct.unpack_from("<II", elf, program_headers + 4)
    struct.pack_into("<H", elf, address - code_address + code_offset, 0xDE00)  # UDF
    (tmp_path / "broken.elf").write_bytes(elf)
    monkeypatch.setattr(firmware, "firmware_image", lambda board: tmp_path / "broken.elf")
    with pytest.raises(runtime.SimulatorError, match=f"exception 3 at {address:#010x}"):
        runtime.run(handmade.pte(handmade.payload()), [X], on="qemu")
