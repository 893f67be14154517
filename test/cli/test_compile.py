"""``torch-ethosu compile``: the forms of MODEL, what it writes, and how it fails."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from torch_ethosu import Report
from torch_ethosu._support.files import write_together
from torch_ethosu.runtime.summary import summarize
from torch_ethosu.scripts.cli.arguments import byte_count


class MakesAFolder:
    """Shows whether a pickle was run."""

    def __reduce__(self):
        return os.mkdir, ("pickle ran",)


def test_every_form_of_a_model_gives_the_same_program(cli, project):
    example = (project.data[:1].clone(),)
    torch.export.save(torch.export.export(project.model, example), "net.pt2")
    torch.save(project.model, "net.pt")
    torch.save(example, "input.pt")
    common = "--calibration", project.samples, "--output-dtype", "int8", "--accuracy", "none"
    for model in [["net.pt2"], ["net.pt", "--allow-pickle", "--model_input", "input.pt"]]:
        cli("compile", *model, "-o", "out/net.pte", *common)
        assert Path("out/net.pte").read_bytes() == project.pte.read_bytes()


def test_a_command_line_of_aot_arm_compiler_carries_over(cli, project):
    printed = cli(
        *(f"--model_name={project.source}", "--delegate", "-q", "--target=ethos-u85-256"),
        *("--system_config=Ethos_U85_SYS_DRAM_Mid", "--memory_mode", "shared_sram"),
        *("--config", "Arm/vela.ini", "--non_strict_export", "-i", "tosa", "--output", "out"),
    )
    assert summarize("out/net_arm_delegate_ethos-u85-256.pte").targets == ["ethos-u85-256"]
    assert Path("tosa/delegate0.tosa").is_file()
    assert "Shared_Sram" in printed and "there is no calibration data" in printed


def test_options_reach_the_program(cli, project):
    printed = cli(
        *("compile", project.source, "-o", "net.pte", "--calibration", project.samples, "--quiet"),
        *("--activation-bits", 16, "--input-dtype", "uint8", "--channels-last"),
        *("--keep-on-cpu", "aten.linear", "--keep-on-cpu", "nothing", "--sram-limit", "64K"),
    )
    summary = summarize("net.pte")
    assert (summary.inputs[0].dtype, summary.inputs[0].dim_order) == ("uint8", [0, 2, 3, 1])
    assert summary.outputs[0].quantized_dtype == "int16"
    assert "aten.linear.default" in printed and "'nothing' matches no operator" in printed


def test_the_reports_are_written(project):
    report = Report.from_json((project.folder / "report.json").read_text())
    assert report.memory.file_size == project.pte.stat().st_size and report.accuracy.layers
    assert (project.folder / "report.html").read_text() == report.to_html()


@pytest.mark.parametrize("language", [["c", "-std=c11"], ["c++", "-std=c++11"]])
def test_the_header_holds_the_aligned_program_and_its_figures(project, tmp_path, language):
    (tmp_path / "main.c").write_text(
        '#include <stdio.h>\n#include "2 nets.h"\nint main(void) {\n'
        "  fwrite(model_2_nets_pte, 1, MODEL_2_NETS_PTE_SIZE, stdout);\n"
        '  fprintf(stderr, "%d %u %u %u %.9g %d", (int)((size_t)model_2_nets_pte % 16),\n'
        "    MODEL_2_NETS_SCRATCH_SIZE, MODEL_2_NETS_PLANNED_ARENA0_SIZE,\n"
        "    MODEL_2_NETS_INPUT0_SIZE,\n"
        "    MODEL_2_NETS_OUTPUT0_SCALE, -MODEL_2_NETS_OUTPUT0_ZERO_POINT);\n}\n"
    )
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{project.folder}"]
    subprocess.run(["cc", "-x", *language, *flags, "main.c"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out"], capture_output=True, check=True)
    summary = summarize(project.pte)
    sizes, output = [summary.scratch + 16, summary.planned_arenas[0], 360], summary.outputs[0]
    assert done.stdout == project.pte.read_bytes()
    figures = [float(word) for word in done.stderr.split()]
    assert figures == pytest.approx([0, *sizes, output.scale, -output.zero_point])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["--bundleio", "-o", "net.pte"], 1, ".bpte"),
        (["--direct_drive"], 2, "--direct_drive is not supported"),
        (["--sram-limit", "lots"], 2, "not a size such as"),
        (["--calibraton", "x"], 2, "unrecognized arguments: --calibraton"),
        (["-t", "u55-512"], 1, "ethos-u55-256, ethos-u65-256"),
        (["--memory-mode", "Fast"], 1, "Shared_Sram"),
        (["--config", "absent.ini"], 1, "'absent.ini' does not exist"),
        (["--vela-flag=--fast"], 1, "--vela-flag: "),
        (["--calibration", "absent.npy"], 1, "absent.npy: No such file"),
        (["--calibration", "wrong.npy"], 1, "wrong.npy: input 'input' has the shape [1, 3, 6, 5]"),
        (["--report", "report.pdf"], 1, "must end in .html or .json or .txt"),
        (["--header", "net.pte"], 1, "also another output"),
        (["--header", "wrong.npy/net.h"], 1, "is not a folder"),
        (["--keep-on-cpu", "aten.nothing"], 1, "no operator aten.nothing"),
        (["--sram-limit", "16"], 1, "--sram-limit"),
        (["--min-sqnr", "30"], 1, "at least 2 calibration samples"),
    ],
)
def test_a_failure_is_short_and_keeps_the_old_file(cli, project, words, status, message):
    Path("net.pte").write_bytes(b"old")
    np.save("wrong.npy", np.zeros((2, 7)))
    assert message in cli("compile", project.source, "-o", "net.pte", *words, status=status)
    assert Path("net.pte").read_bytes() == b"old"
    assert sorted(os.listdir()) == ["net.pte", "wrong.npy"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("net.onnx", "", "give a file that ends in .pt2"),
        ("net.pt2", "text", "not written by torch.export.save"),
        ("net.pt", "text", "not written by torch.save"),
        ("net.py", "def build(): pass", "defines no ModelUnderTest"),
        ("net.py", "\n1 / 0", "net.py:2: 1 / 0"),
        ("net.py", "def (", "SyntaxError"),
        ("net.py", "raise SystemExit(0)", "exited (0) while it was loaded"),
        ("net.py", "import torch\nModelUnderTest = torch.nn.Tanh()", "add --input-shape"),
        (
            "net.py",
            "import torch\nclass ModelUnderTest(torch.nn.Module):\n def forward(self, x):\n"
            "  return x if x.sum() > 0 else -x\nModelInputs = torch.ones(3)",
            "net.py:4 (return x if",
        ),
    ],
)
def test_a_bad_model_file(cli, name, content, message):
    Path(name).write_text(content)
    assert message in cli("compile", name, status=1)


def test_an_unknown_example_lists_them(cli):
    assert "digits, keyword_spotter" in cli("compile", "digts", status=1)


def test_weights_alone_are_no_model(cli, project):
    torch.save(project.model.state_dict(), "weights.pth")
    assert "holds weights, but no model" in cli("compile", "weights.pth", status=1)


def test_pickled_code_needs_the_flag(cli, project):
    torch.save(MakesAFolder(), "code.pt")
    torch.export.save(torch.export.export(torch.nn.Tanh(), (torch.ones(2),)), "clean.pt2")
    with zipfile.ZipFile("clean.pt2") as clean, zipfile.ZipFile("code.pt2", "w") as changed:
        for name in clean.namelist():
            is_example = "sample_inputs" in name
            changed.writestr(name, Path("code.pt").read_bytes() if is_example else clean.read(name))
    for words in [["code.pt"], ["code.pt2"], [project.source, "--calibration", "code.pt"]]:
        assert "add --allow-pickle" in cli("compile", *words, status=1)
    assert not Path("pickle ran").exists()
    cli("compile", "code.pt", "--allow-pickle", status=1)
    assert Path("pickle ran").exists()


def test_an_interrupt_while_writing_keeps_every_old_file(cli, project, monkeypatch):
    def interrupted(path, data):
        real(path, data[:10])
        if data.startswith(b"/*"):
            raise KeyboardInterrupt

    real, old = Path.write_bytes, {Path("net.pte"): "old", Path("net.h"): "old"}
    write_together(old)
    monkeypatch.setattr(Path, "write_bytes", interrupted)
    words = "-o", "net.pte", "--header", "net.h", "--accuracy", "none"
    assert "interrupted" in cli("compile", project.source, *words, status=130)
    assert {path: path.read_text() for path in Path().iterdir()} == old


@pytest.mark.parametrize(
    ("text", "number"), [("400K", 409600), ("1.5 MiB", 1572864), ("2kb", 2048), ("0x100", 256)]
)
def test_sizes(text, number):
    assert byte_count(text) == number


def test_help_inspect_and_quick_errors_do_not_import_torch(project):
    script = (
        "import sys; from torch_ethosu.scripts.cli import main\n"
        "assert main(['compile', '--help']) == 0 and 'numpy' not in sys.modules\n"
        "assert main(['inspect', sys.argv[1]]) == 0 and main(['compile', 'a', '-t', 'b']) == 1\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, project.pte], check=True, capture_output=True)


@pytest.mark.slow
def test_the_installed_command_prints_none_of_the_dependencies_warnings(tmp_path):
    command = [Path(sys.executable).with_name("torch-ethosu"), "compile", "keyword_spotter"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "1 delegate, 0 operators on the CPU" in done.stdout
