"""The FVP launchers, against stand-in programs. They have not met a real FVP."""

from __future__ import annotations

import functools
import json
import os
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path

import handmade
import pytest
import torch

from torch_ethosu import runtime
from torch_ethosu.runtime import images
from torch_ethosu.runtime import program as program_module

X = torch.arange(-24, 24, dtype=torch.int8)
FVP_300 = "FVP_Corstone_SSE-300_Ethos-U55"
ECHO = """
    Path("output0.bin").write_bytes(Path("input0.bin").read_bytes()[::-1])
    Path("result.txt").write_text("result=ok\\ndetail=\\ncycles=5000000000\\nend\\n")
"""

StandIn = Callable[..., Path]


@functools.cache
def program(config: int = handmade.U55) -> bytes:
    return handmade.pte(handmade.payload(config=config))


@pytest.fixture
def stand_in(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> StandIn:
    """Puts Python code alone on PATH under an FVP's name. It records its image and arguments."""
    folder = tmp_path / "Arm tools, v1"
    folder.mkdir()
    monkeypatch.setenv("PATH", str(folder))

    def image(board: str) -> Path:
        (tmp_path / board).write_text(board)
        return tmp_path / board

    monkeypatch.setattr(images, "payload_image", image)
    monkeypatch.setattr(images, "library_image", lambda board, _: f"{board} library".encode())
    monkeypatch.setattr(program_module, "has_cross_compiler", lambda: True)

    def install(body: str, name: str = FVP_300) -> Path:
        record, script = tmp_path / "record.json", tmp_path / "stand_in.py"
        script.write_text(
            "import json, os, sys, time\nfrom pathlib import Path\n"
            "image = Path(sys.argv[sys.argv.index('-a') + 1]).read_text()\n"
            f"Path({str(record)!r}).write_text(json.dumps([image, *sys.argv[1:]]))\n"
            + textwrap.dedent(body)
        )
        # A wrapper that does not exec, as real ones often are.
        (folder / name).write_text(f'#!/bin/sh\n"{sys.executable}" -S "{script}" "$@"\nexit $?\n')
        (folder / name).chmod(0o755)
        return record

    return install


@pytest.mark.parametrize(
    ("config", "name", "image", "setting"),
    [
        (handmade.U55, FVP_300, "corstone300", "ethosu.num_macs=128"),
        (handmade.U65, "FVP_Corstone_SSE-300_Ethos-U65", "corstone300", "ethosu.num_macs=256"),
        (
            0x2000261B,
            "FVP_Corstone_SSE-320",
            "corstone320",
            "mps4_board.subsystem.ethosu.num_macs=2048",
        ),
    ],
)
def test_each_npu_gets_its_fvp(
    stand_in: StandIn, config: int, name: str, image: str, setting: str
) -> None:
    record = stand_in(ECHO, name)
    loaded = runtime.load(program(config), "fvp", simulator_args=["--stat"])
    for _ in range(2):
        assert torch.equal(loaded(X)[0], X.flip(0))
        assert loaded.cycles == 5_000_000_000
    seen = json.loads(record.read_text())
    assert (seen[0], seen[seen.index(setting) - 1], seen[-1]) == (
        f"{image} library",
        "-C",
        "--stat",
    )


def test_without_a_library_the_fvp_gets_the_payload(
    stand_in: StandIn, monkeypatch: pytest.MonkeyPatch
) -> None:
    record = stand_in(ECHO + "    assert Path('payload.bin').exists()")
    monkeypatch.setattr(program_module, "has_cross_compiler", lambda: False)
    loaded = runtime.load(program(), "fvp")
    assert [torch.equal(y, X.flip(0)) for (y,) in loaded.run_all([[X], [X]])] == [True, True]
    assert (json.loads(record.read_text())[0], loaded.cycles) == ("corstone300", 5_000_000_000)


def test_the_corstone_320_finds_its_own_python(
    stand_in: StandIn, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (libraries := tmp_path / "python/lib").mkdir(parents=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    check = f"    assert os.environ['LD_LIBRARY_PATH'] == {f'{libraries}:/mine'!r}"
    stand_in(f"\n{check}{ECHO}", "FVP_Corstone_SSE-320")
    assert torch.equal(runtime.run(program(handmade.U85), [X], on="fvp")[0], X.flip(0))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit('no licence')", r"no result\.txt .* status 1; its output ends:\n  no licence"),
        ("print('all tests passed')", r"no result\.txt .* status 0"),
        ("Path('result.txt').write_text('result=ok\\n')", "incomplete"),
        ("Path('result.txt').write_text('result=ok\\nend\\n')", r"no output0\.bin"),
        (ECHO + "    Path('output0.bin').write_bytes(b'123')", "3 bytes for output 0, not 48"),
        (
            "Path('result.txt').write_text('result=firmware fault\\ndetail=3\\nend')",
            r"failed \(3\)",
        ),
    ],
)
def test_no_result_is_never_a_pass(stand_in: StandIn, body: str, message: str) -> None:
    stand_in(body)
    with pytest.raises(runtime.SimulatorError, match=message):
        runtime.run(program(), [X], on="fvp")


def test_the_firmwares_refusal_keeps_its_cause(stand_in: StandIn) -> None:
    stand_in("Path('result.txt').write_text('result=wrong NPU\\ndetail=a=b\\nend\\n')")
    with pytest.raises(runtime.ExecutionError, match=r"^wrong NPU: a=b$"):
        runtime.run(program(), [X], on="fvp")


def test_an_fvp_that_is_missing_or_cannot_start(stand_in: StandIn) -> None:
    with pytest.raises(runtime.SimulatorError, match=f"{FVP_300} is not on PATH"):
        runtime.load(program(), "fvp")
    stand_in("")
    Path(os.environ["PATH"], FVP_300).write_text("#!/no/such/interpreter\n")
    with pytest.raises(runtime.SimulatorError, match="did not start"):
        runtime.run(program(), [X], on="fvp")


def test_a_hung_fvp_is_ended_with_its_children(stand_in: StandIn, tmp_path: Path) -> None:
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    stand_in(f"held = open({str(pipe)!r}, 'w')\ntime.sleep(100)\nprint('outlived', file=held)")
    with pytest.raises(runtime.SimulatorError, match="timeout of 1 s"):
        runtime.run(program(), [X], on="fvp", timeout=1)
    os.set_blocking(reader, True)
    with open(reader) as end:
        assert end.read() == ""  # returns once no process holds the other end


def test_a_runner_image_gets_the_whole_program(stand_in: StandIn, tmp_path: Path) -> None:
    body = """
        line = next(a for a in sys.argv if "semihosting-cmd_line=" in a).split("=")[1]
        flags = dict(zip(*[iter(line.strip("'").split()[1:])] * 2))
        assert Path(flags["-m"]).read_bytes()[4:8] == b"ET12"
        Path(flags["-o"] + "-0.bin").write_bytes(Path(flags["-i"]).read_bytes()[{kept}])
    """
    runner = tmp_path / "my runner, v2.elf"
    runner.write_text("the user's image")
    x = X.reshape(1, 2, 4, 6)
    pte = handmade.pte(handmade.payload(), "CHAR", x.shape, [(0, 2, 3, 1), (0, 1, 2, 3)])

    record = stand_in(body.format(kept=":"))
    (output,) = runtime.run(pte, [x], on="fvp", runner=runner)
    assert torch.equal(output.flatten(), x.permute(0, 2, 3, 1).flatten())
    assert json.loads(record.read_text())[0] == "the user's image"

    stand_in(body.format(kept="1:"))
    with pytest.raises(runtime.SimulatorError, match="has 47 bytes, not 48"):
        runtime.run(pte, [x], on="fvp", runner=runner)
    with pytest.raises(FileNotFoundError, match="no runner image"):
        runtime.load(pte, "fvp", runner=tmp_path / "other.elf")
