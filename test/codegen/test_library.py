"""Generated libraries: their API, their files, their sizes, and their bytes on QEMU."""

import re
from dataclasses import replace

import pytest
import torch

import torch_ethosu
from codegen import native, programs
from codegen.native import STRICT, needs_arm_tools, shell
from torch_ethosu import runtime
from torch_ethosu.runtime import codegen, images, simulators
from torch_ethosu.runtime.firmware import LibraryFirmware
from torch_ethosu.runtime.summary import summarize

U65 = "ethos-u65-256"  # whose default memory mode has dedicated SRAM
MODELS = pytest.mark.parametrize("model", [programs.cnn, programs.streaming, programs.detector])


@MODELS
def test_a_library_gives_the_hosts_bytes_under_the_sanitizers(model, tmp_path):
    native.check_against_executorch(model().pte, programs.calls_for(model().pte), tmp_path)


@needs_arm_tools
@MODELS
def test_a_library_gives_the_hosts_bytes_on_qemu(model, monkeypatch):
    pte, starts, start = model().pte, [], simulators.Qemu.run
    monkeypatch.setattr(simulators.Qemu, "run", lambda *a, **k: starts.append(1) or start(*a, **k))
    calls = programs.calls_for(pte)
    wanted, program = runtime.load(pte).run_all(calls), runtime.load(pte, "qemu")
    assert not torch.equal(wanted[0][0], wanted[1][0])
    native.assert_same([*program.run_all(calls[:-1]), program(*calls[-1])], wanted)
    assert (program.library_refusal, len(starts)) == (None, 2)
    program.reset()
    native.assert_same([program(*calls[0])], wanted[:1])


def test_the_detector_is_split_and_its_scores_tie():
    pte = programs.detector().pte
    assert sum(step.scratch is not None for step in summarize(pte).steps) == 2
    boxes, _ = runtime.run(pte, programs.calls_for(pte)[0])
    assert len(boxes[..., 4].unique()) < 20


def test_the_cortex_m_operators_give_the_same_bytes(tmp_path):
    torch.manual_seed(0)
    model, x = torch.nn.Linear(7, 5), torch.randn(3, 7)
    pte = torch_ethosu.compile(model, x, calibration=x, cortex_m_kernels=True).pte
    assert b"cortex_m::dequantize" in pte and b"quantized_decomposed" not in pte
    native.check_against_executorch(pte, programs.calls_for(pte), tmp_path)
    assert "MODEL_INPUT0_SCALE" in (tmp_path / "model.h").read_text()


def test_two_libraries_share_an_arena(tmp_path):
    programs.streaming().save_library(tmp_path / "a", "stream")
    programs.cnn(U65).save_library(tmp_path / "b", "Cnn")
    sources = tmp_path / "a/stream.c", tmp_path / "b/Cnn.c", native.HERE / "c/api_test.c"
    shell(native.build(tmp_path, *sources, flags=["-I", tmp_path / "a", "-I", tmp_path / "b"]))


def test_the_self_test_notices_one_wrong_bit_and_can_be_left_out(tmp_path):
    pte = programs.cnn().pte
    given = programs.calls_for(pte)[0]
    torch_ethosu.save_library(pte, tmp_path, self_test=given)
    data = tmp_path / "model_data.h"
    stored = re.search(r"test_output\d+\[\] = \{\n(\w+)", data.read_text())
    assert int(stored[1], 16) == runtime.run(pte, given)[0][0, :4].view(torch.uint32).item()

    data.write_text(data.read_text().replace(stored[0], f"{stored[0]} ^ 1"))
    sources = "-I", tmp_path, tmp_path / "model.c", native.HERE / "c/runner.c"
    assert native.run(native.build(tmp_path, *sources), pte, [])[0] == 8
    shell("cc", "-c", *STRICT, "-DMODEL_SELF_TEST=0", "model.c", cwd=tmp_path)
    assert "test" not in shell("nm", "model.o", cwd=tmp_path)


def test_the_example_builds_with_cmake_and_runs(tmp_path):
    programs.cnn(U65).save_library(tmp_path / "library")
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.20)
        project(application C)
        add_subdirectory(library)
        add_executable(application library/example/main.c "{native.HERE}/c/emulated_driver.c")
        target_include_directories(application PRIVATE "{native.ROOT}")
        target_link_libraries(application PRIVATE model_library "{native.library_path()}")
    """)
    shell("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_C_FLAGS={' '.join(STRICT)}")
    shell("cmake", "--build", tmp_path / "build")
    shell(tmp_path / "build/application")


@needs_arm_tools
@pytest.mark.parametrize(
    "compiler",
    [
        ("cc", "-std=c99", "-DMODEL_MULTI_VARIANT_DRIVER=1"),
        ("c++", "-x", "c++", "-std=c++11"),
        ("arm-none-eabi-gcc", "-std=c99", *images.CPU_FLAGS),
        ("arm-none-eabi-g++", "-x", "c++", "-std=c++17", *images.CPU_FLAGS),
    ],
    ids=lambda compiler: compiler[0],
)
def test_it_is_strict_c99_and_cpp_and_agrees_with_the_drivers_header(compiler, tmp_path):
    programs.detector().save_library(tmp_path)
    header = "-include", native.ROOT / "runtime/driver/ethosu_driver.h"
    shell(*compiler, *STRICT, *header, "-I.", "-c", "model.c", "example/main.c", cwd=tmp_path)


@needs_arm_tools
def test_an_int8_cnn_needs_its_scratch_and_little_else(tmp_path):
    sizes, scratch = programs.cnn().save_library(tmp_path), summarize(programs.cnn().pte).scratch
    compiler = "arm-none-eabi-gcc", *images.CPU_FLAGS, "-Os", "-I.", "-fstack-usage", "-c"
    (tmp_path / "ram.c").write_text(
        '#include "model.h"\nchar a[MODEL_ARENA_SIZE]; model_instance m;'
    )
    shell(*compiler, "model.c", "ram.c", cwd=tmp_path)

    def section_bytes(*names):
        table = shell("arm-none-eabi-size", "-A", "model.o", "ram.o", cwd=tmp_path)
        return sum(
            int(size) for name, size in re.findall(r"\.(\w+) +(\d+)", table) if name in names
        )

    # With the self-test, and as if every function were on the stack at once.
    stack = sum(map(int, re.findall(r"\t(\d+)\t", (tmp_path / "model.su").read_text())))
    assert scratch < section_bytes("bss", "data") + stack <= scratch + 256
    assert sizes.code / 2 < section_bytes("text") < min(2 * sizes.code, 2000)
    assert sizes.constants < section_bytes("rodata") < sizes.constants + 1200
    assert "memmove" not in (tmp_path / "model.c").read_text()
    assert sizes == codegen.library_sizes(programs.cnn().pte)


@needs_arm_tools
def test_helium_quantizes_and_dequantizes_as_plain_c_and_the_host_do(tmp_path):
    from codegen.test_operators import SCOPE, Fn, lower

    q = SCOPE["q"]
    qparams = [
        (0.25, -3, -128, 127, torch.int8),
        (0.0137, 140, 0, 255, torch.uint8),
        (0.0009, 0, -32767, 32767, torch.int16),
    ]

    def forward(x):
        quantized = [q.quantize_per_tensor(x, *each) for each in qparams]
        return *quantized, *map(
            lambda y, each: q.dequantize_per_tensor(y, *each), quantized, qparams
        )

    extremes = torch.tensor([torch.inf, -torch.inf, 1e30, -1e30, 1e-42, -0.0])
    x = torch.cat([torch.arange(-300, 300) / 8, torch.randn(2001) * 2, extremes])
    pte = lower(Fn(forward), [x])
    wanted = runtime.run(pte, [x])
    native.assert_same([wanted], [forward(x)])
    native.assert_same(native.run(native.build_runner(pte, tmp_path), pte, [[x]])[1], [wanted])

    shell("arm-none-eabi-gcc", *images.CPU_FLAGS, "-O2", "-S", "model.c", cwd=tmp_path)
    assert re.search(r"vcvtn\.s32\.f32\s+q", (tmp_path / "model.s").read_text())
    library = codegen.generate(pte, self_test=False)
    library = replace(
        library, files={**library.files, "model.h": _as_u55(library.files["model.h"])}
    )
    firmware = LibraryFirmware(simulators.Qemu(timeout=60), library)
    (got,) = firmware.run([[x.numpy().tobytes()]], [y.nbytes for y in wanted])
    assert got == [y.numpy().tobytes() for y in wanted]


def _as_u55(header):
    """The firmware starts an NPU, also for a program that does not use it."""
    return header.replace("LOG2_MACS 0u", "LOG2_MACS 7u")


@pytest.mark.parametrize(
    "name", ["", "2fast", "a b", "a*/b", "../up", "é", "x\n", "_x", "@name@", "n" * 41, "String"]
)
def test_a_name_must_be_a_free_c_identifier(name, tmp_path):
    with pytest.raises(ValueError, match="name"):
        programs.cnn().save_library(tmp_path / "library", name)
    assert not list(tmp_path.iterdir())


def test_only_an_earlier_library_of_the_same_name_is_replaced(tmp_path, monkeypatch):
    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    programs.cnn().save_library(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    first = files()
    programs.streaming().save_library(tmp_path)
    assert files().keys() == first.keys() and files() != first
    programs.cnn().save_library(tmp_path)
    assert files() == first

    with pytest.raises(FileExistsError, match=r"CMakeLists\.txt: it exists"):
        programs.cnn().save_library(tmp_path, "other")

    write = type(tmp_path).write_bytes

    def fill_the_disk(path, data):
        if b"zephyr_library" in data:
            raise OSError(28, "No space left on device")
        return write(path, data)

    monkeypatch.setattr(type(tmp_path), "write_bytes", fill_the_disk)
    with pytest.raises(OSError, match="No space left"):
        programs.streaming().save_library(tmp_path)
    assert files() == first


def test_the_header_describes_the_inputs_and_outputs(tmp_path):
    programs.cnn().save_library(tmp_path)
    macros = dict(re.findall(r"#define MODEL_(\w+) (.*)", (tmp_path / "model.h").read_text()))
    (port,) = summarize(programs.cnn().pte).inputs
    assert (macros["INPUT0_SHAPE"], macros["INPUT0_DIM_ORDER"]) == (
        "{1, 3, 16, 16}",
        "{0, 2, 3, 1}",
    )
    assert float(macros["INPUT0_SCALE"].rstrip("f")) == pytest.approx(port.scale, rel=1e-7)
    assert (macros["INPUT0_ZERO_POINT"], macros["OUTPUT0_SIZE"]) == (f"({port.zero_point})", "10u")


def test_the_names_of_inputs_are_comments_unless_they_could_be_more(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, image, offsets):
            return image + offsets

    example = torch.randn(1, 4), torch.randn(1, 4)
    pte = torch_ethosu.compile(Model(), example, calibration=[example]).pte
    header = codegen.generate(pte.replace(b",offsets", b",*/ oops")).files["model.h"]
    assert "/* input0 (image): float32[1, 4] */" in header and "oops" not in header
    assert "/* input1: float32[1, 4] */" in header


@pytest.mark.parametrize("stride", [71, pytest.param(5, marks=pytest.mark.slow)])
def test_a_damaged_program_gives_a_library_or_a_clear_error(stride):
    whole, refused = programs.streaming().pte, 0
    for at in range(0, whole.index(b"vela_bin_stream"), stride):
        try:
            codegen.generate(whole[:at] + bytes([whole[at] ^ 3]) + whole[at + 1 :], self_test=False)
        except (ValueError, runtime.ExecutionError):
            refused += 1
    assert refused > 5
