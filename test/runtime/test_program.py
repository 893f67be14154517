"""load, run and register on the emulator, and the .pte reader beneath them."""

from __future__ import annotations

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import handmade
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from helpers import Fn

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu.runtime import adapter, cache
from torch_ethosu.runtime.host_method import tensor_argument
from torch_ethosu.runtime.pte import TensorSpec, read_pte

X = torch.arange(-24, 24, dtype=torch.int8)
CONTIGUOUS, CHANNELS_LAST = (0, 1, 2, 3), (0, 2, 3, 1)


@functools.cache
def copying() -> bytes:
    return handmade.pte(handmade.payload())


@functools.cache
def accumulating() -> bytes:
    """CPU operators only: a mutable buffer, a dynamic shape and an input that is no tensor."""

    class Accumulate(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("total", torch.full((2,), 5.0))

        def forward(self, x: torch.Tensor, gain: int, index: torch.Tensor) -> Any:
            self.total.add_(torch.arange(2.0)[index])
            return x * gain, self.total + 0

    example = (torch.ones(3, 2), 2, torch.zeros(1, dtype=torch.long))
    shapes = ({0: torch.export.Dim("rows", max=4)}, None, None)
    edge = to_edge(torch.export.export(Accumulate(), example, dynamic_shapes=shapes))
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    return edge.to_executorch(config).buffer


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("CHAR", torch.int8),
        ("BYTE", torch.uint8),
        ("SHORT", torch.int16),
        ("INT", torch.int32),
        ("BOOL", torch.bool),
    ],
)
def test_every_boundary_dtype_crosses(name: str, dtype: torch.dtype) -> None:
    size = dtype.itemsize
    data = handmade.payload(inputs=[(48, size, 0)], outputs=[(48, size, 192)])
    x = (torch.arange(48) * 40503 % 70001 * (torch.arange(48) % 3)).to(dtype)
    (output,) = runtime.run(handmade.pte(data, name), [x])
    torch.testing.assert_close(output, x)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_inputs_and_outputs_follow_the_programs_dim_order(
    memory_format: torch.memory_format,
) -> None:
    x = X.reshape(1, 2, 4, 6).contiguous(memory_format=memory_format)

    def through(*orders: tuple[int, ...]) -> torch.Tensor:
        return runtime.run(handmade.pte(handmade.payload(), "CHAR", x.shape, orders), [x])[0]

    assert torch.equal(
        through(CHANNELS_LAST, CONTIGUOUS).flatten(), x.permute(0, 2, 3, 1).flatten()
    )
    assert torch.equal(through(CONTIGUOUS, CHANNELS_LAST).permute(0, 2, 3, 1).flatten(), X)


@pytest.mark.parametrize("planned", [True, False])
def test_outputs_outlast_the_next_call(tmp_path: Path, planned: bool) -> None:
    path = tmp_path / "my model, v2.pte"
    path.write_bytes(handmade.pte(handmade.payload(), planned=planned))
    program = runtime.load(path)
    (first,), (second,) = program(X), program(X.numpy()[::-1])
    assert torch.equal(first, X) and torch.equal(second, X.flip(0))
    assert (program.inputs[0].shape, program.outputs[0].dtype) == ((48,), "int8")
    assert program.cycles is None


def test_state_lasts_until_reset_or_failure() -> None:
    program, x, one = runtime.load(accumulating()), torch.ones(3, 2), torch.tensor([1])
    assert [program(x, one)[1].tolist() for _ in range(2)] == [[6, 6], [7, 7]]
    with pytest.raises(ValueError):  # refused before it runs
        program(x)
    assert program(x, one)[1].tolist() == [8, 8]
    program.reset()
    assert program(x, one)[1].tolist() == [6, 6]
    with pytest.raises(runtime.ExecutionError, match="ExecuTorch error"):
        program(x, torch.tensor([9]))
    assert program(x, one)[1].tolist() == [6, 6]


def test_a_missing_kernel_is_named_in_the_error(capfd: pytest.CaptureFixture[str]) -> None:
    pte = accumulating().replace(b"aten::mul", b"aten::mud")
    capfd.readouterr()
    with pytest.raises(runtime.ExecutionError, match=r"OperatorMissing while loading.*aten::mud"):
        runtime.load(pte)
    assert capfd.readouterr().err == ""


def test_dynamic_shapes_and_fixed_inputs() -> None:
    program, index = runtime.load(accumulating()), torch.tensor([0])
    assert program(torch.ones(2, 2), 2, index)[0].tolist() == [[2, 2]] * 2
    with pytest.raises(ValueError, match=r"\(4, 2\) or less, not \(5, 2\)"):
        program(torch.ones(5, 2), index)
    with pytest.raises(ValueError, match="input 1 was fixed to 2"):
        program(torch.ones(2, 2), 3, index)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ([], ValueError, r"takes 1 input\(s\), but got 0"),
        ([X, X], ValueError, "but got 2"),
        ([X.reshape(6, 8)], ValueError, r"input 0 must have the shape \(48,\), not \(6, 8\)"),
        ([X[1:]], ValueError, "must have the shape"),
        ([X.float()], TypeError, "input 0 must be int8, not float32"),
        ([X.tolist()], TypeError, "must be a tensor, not list"),
        (X, TypeError, "a list of tensors"),
    ],
)
def test_wrong_inputs_are_named(inputs: Any, error: type[Exception], message: str) -> None:
    with pytest.raises(error, match=message):
        runtime.run(copying(), inputs)


@pytest.mark.filterwarnings("ignore::torch_ethosu.FallbackWarning")
def test_values_that_the_npu_cannot_hold_are_refused() -> None:
    def forward(m: Any, quantized: Any, on_cpu: Any, count: Any) -> Any:
        return quantized.view(2, 2) * 2, m.in_float(on_cpu), count + 1

    x, count = torch.tensor([-1.0, 0.0, 0.5, 1.0]), torch.arange(4)
    example = (x, x.clone(), count)
    spec = torch_ethosu.EthosUCompileSpec("ethos-u55-128")
    quantizer = torch_ethosu.EthosUQuantizer(spec)
    quantizer.set_global(torch_ethosu.get_symmetric_quantization_config())
    quantizer.set_module_name("in_float", None)
    model = Fn(forward, in_float=torch.nn.Tanh())
    compiled = torch_ethosu.compile(
        model, example, spec, calibration=[example], quantizer=quantizer
    )
    program = runtime.load(compiled.pte)
    nan = torch.full((4,), torch.nan)
    with pytest.raises(ValueError, match="input 0 holds NaN"):
        program(nan, x.clone(), count)
    for value in (2**31, -(2**31) - 1):
        with pytest.raises(OverflowError, match=f"input 2 holds {value}, .* 32-bit"):
            program(x, x.clone(), torch.tensor([0, 1, value, 2]))

    extremes = torch.tensor([-torch.inf, torch.inf, 1e30, -1e30])
    doubled, in_float, counted = program(extremes, nan, count - 2**31)
    torch.testing.assert_close(doubled, torch.tensor([[-2.0, 2], [2, -2]]), atol=0.05, rtol=0)
    assert in_float.isnan().all() and torch.equal(counted, count - 2**31 + 1)
    assert extremes[1] == torch.inf


def test_nan_is_also_refused_where_python_quantizes_it() -> None:
    x = torch.randn(1, 4)
    compiled = torch_ethosu.compile(torch.nn.ReLU(), x, calibration=x, input_dtype=torch.int8)
    with pytest.raises(ValueError, match="input 0 holds NaN"):
        compiled(x * torch.nan)


def test_an_int64_input_that_stays_on_the_cpu_keeps_its_64_bits() -> None:
    x = torch.tensor([2**40])
    pte = to_edge(torch.export.export(Fn(lambda x: x + 1), (x,))).to_executorch().buffer
    assert runtime.run(pte, [x])[0] == 2**40 + 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on": "npu"}, "'emulator', 'qemu' or 'fvp'"),
        ({"method": "backward"}, r"only \['forward'\]"),
        ({"timeout": 0}, "positive"),
        ({"runner": "runner.elf"}, "needs on='fvp'"),
    ],
)
def test_wrong_options_are_named(options: Any, message: str) -> None:
    with pytest.raises(ValueError, match=message):
        runtime.load(copying(), **options)


@pytest.mark.parametrize(
    ("cause", "data"),
    [
        ("truncated payload", handmade.payload()[:-16]),
        ("wrong NPU", handmade.payload(config=0x1809)),
        ("wrong input size", handmade.payload(inputs=[(47, 1, 0)])),
        ("wrong output size", handmade.payload(outputs=[(49, 1, 0)])),
        ("wrong tensor type", handmade.payload(inputs=[(24, 2, 0)])),
        ("out of bounds", handmade.payload(scratch_size=368)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_failed_delegate_raises_its_cause(cause: str, data: bytes) -> None:
    with pytest.raises(runtime.ExecutionError) as raised:
        runtime.run(handmade.pte(data), [X])
    assert raised.value.cause == cause


def test_fast_scratch_is_as_recorded_or_else_ample() -> None:
    data = handmade.via_fast_scratch(1 << 20)
    for specs in ({}, {"fast_scratch_size": b"1048624"}):
        assert torch.equal(runtime.run(handmade.pte(data, specs=specs), [X])[0], X)
    with pytest.raises(runtime.ExecutionError, match="out of bounds"):
        runtime.run(handmade.pte(data, specs={"fast_scratch_size": b"1048623"}), [X])


def test_register_serves_executorchs_own_runtime(capfd: pytest.CaptureFixture[str]) -> None:
    runtime.register()
    runtime.register()
    from executorch.runtime import Runtime

    def execute(pte: bytes) -> Any:
        program = Runtime.get().load_program(pte)
        return program.load_method("forward").execute([X])

    assert torch.equal(execute(copying())[0], X)
    with pytest.raises(RuntimeError):
        execute(handmade.pte(handmade.payload(scratch_size=368)))
    assert "EthosUBackend: out of bounds" in capfd.readouterr().err


def test_two_threads_are_inside_two_programs_at_once() -> None:
    both_inside = threading.Barrier(2, timeout=60)

    def meet(_: int) -> None:
        argument = tensor_argument(X.data_ptr(), X.shape)
        adapter.Method(copying(), "forward").execute([argument], 1, lambda *_: both_inside.wait())

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(meet, range(2)))


def test_threads_get_their_own_results() -> None:
    pte = handmade.pte(handmade.via_fast_scratch(0), specs={"fast_scratch_size": b"48"})
    programs = [runtime.load(pte), runtime.load(pte)]
    with ThreadPoolExecutor(4) as pool:  # so each program is also shared
        outputs = list(pool.map(lambda i: programs[i % 2](X.roll(i))[0], range(400)))
    assert all(torch.equal(output, X.roll(i)) for i, output in enumerate(outputs))


def test_the_reader_describes_a_program() -> None:
    data = handmade.payload(config=handmade.U85)
    orders = (CHANNELS_LAST, CONTIGUOUS)
    pte = handmade.pte(data, "CHAR", (1, 2, 4, 6), orders, {"fast_scratch_size": b"64"})
    method = read_pte(pte).method()
    assert method.inputs == [TensorSpec("int8", (1, 2, 4, 6), CHANNELS_LAST, dynamic=False)]
    assert method.planned_arena_sizes == (384,)
    (delegate,) = method.delegates
    assert (delegate.data, delegate.fast_scratch_size) == (data, 64)
    assert (str(delegate.payload.npu), delegate.payload.weights_size) == ("ethos-u85-256", 64)
    method = read_pte(accumulating()).method()
    assert "aten::index.Tensor_out" in method.cpu_operators
    (total,) = [x for x in method.values if isinstance(x, TensorSpec) and x.data and x.address]
    assert total.data.cast("f").tolist() == [5, 5]


def test_a_damaged_pte_is_a_value_error() -> None:
    whole = copying()
    for size in range(0, len(whole) - 16, 7):
        with pytest.raises(ValueError, match=r"not a \.pte file|truncated or corrupt"):
            read_pte(whole[:size])
    refused = 0
    for at in range(len(whole)):
        try:
            read_pte(whole[:at] + b"\xfe" + whole[at + 1 :])
        except ValueError:
            refused += 1
    assert refused > 100


def test_a_missing_compiler_is_named(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TORCH_ETHOSU_CACHE", str(tmp_path))
    for compiler, message in (("no-such-c++", "needs a C.. ?17 compiler"), ("false", "status 1")):
        monkeypatch.setenv("CXX", compiler)
        with pytest.raises(runtime.EmulatorUnavailable, match=message):
            adapter._load_and_register.__wrapped__()
    assert not list(tmp_path.iterdir())


def test_a_cached_file_is_built_once(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TORCH_ETHOSU_CACHE", str(tmp_path / "new folder"))
    versions = iter(["first", "second"])

    def build(folder: Path) -> Path:
        (folder / "made").write_text(next(versions))
        return folder / "made"

    assert [cache.cached("thing", build).read_text() for _ in range(2)] == ["first", "first"]
