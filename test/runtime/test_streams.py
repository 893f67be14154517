"""run_payload and run_vela."""

from __future__ import annotations

import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import handmade
import numpy as np
import pytest
from handmade import FAST, SCRATCH, copy

from torch_ethosu.runtime import EmulatorUnavailable, ExecutionError, library, run_payload, run_vela
from torch_ethosu.runtime.streams import sharing_an_npu

X = np.arange(-24, 24, dtype=np.int8)


def test_outputs_are_signed_and_have_the_streams_shape() -> None:
    data = handmade.payload(inputs=[(4, 2, 0), (3, 4, 16)], outputs=[(3, 4, 208), (4, 2, 192)])
    halves, words = np.array([1, 2, 3, 65535], np.uint16), np.array([[7, -8, 9]], ">i4")
    first, second = run_payload(data, [halves, words])
    assert (first.dtype, first.shape) == (np.int32, (1, 1, 1, 1, 1, 3))
    assert first.ravel().tolist() == [7, -8, 9]
    assert second.ravel().tolist() == [1, 2, 3, -1]


def test_a_strided_input_is_read_in_logical_order() -> None:
    transposed = X.reshape(6, 8).T
    (output,) = run_payload(handmade.payload(), [transposed])
    assert output.ravel().tolist() == transposed.ravel().tolist()


def test_a_payload_may_lie_at_any_address() -> None:
    odd = memoryview(b"x" + handmade.payload())[1:]
    assert run_payload(odd, [X])[0].ravel().tolist() == X.tolist()


def test_a_shared_npu_goes_on_after_a_stream_has_failed() -> None:
    with sharing_an_npu():
        with pytest.raises(ExecutionError, match="out of bounds"):
            run_payload(handmade.payload(scratch_size=368), [X])
        with pytest.raises(ExecutionError, match="wrong NPU"):
            run_payload(handmade.payload(), [X], target="ethos-u85-128")
        assert run_payload(handmade.payload(), [X])[0].ravel().tolist() == X.tolist()


def test_scratch_starts_as_noise() -> None:
    (never_written,) = run_payload(handmade.payload(commands=[]), [X])
    assert len(np.unique(never_written)) > 30


@pytest.mark.parametrize(
    ("cause", "data", "inputs", "options"),
    [
        ("truncated payload", handmade.payload()[:-40], [X], {}),
        ("truncated payload", b"", [X], {}),
        ("corrupt payload", handmade.payload().replace(b"COP1", b"COP9"), [X], {}),
        ("corrupt payload", handmade.payload(scratch_size=200), [X], {}),
        ("unsupported payload", handmade.payload().replace(b"weight_", b"height_"), [X], {}),
        ("wrong NPU", handmade.payload(), [X], {"target": "ethos-u55-256"}),
        ("wrong NPU", handmade.payload(), [X], {"target": "ethos-u85-128"}),
        ("wrong NPU", handmade.payload(config=0x70001807), [X], {}),
        ("wrong tensor count", handmade.payload(), [X, X], {}),
        ("wrong tensor type", handmade.payload(), [X.astype(np.int16)], {}),
        ("wrong input size", handmade.payload(), [X[1:]], {}),
        ("out of bounds", handmade.payload(scratch_size=368), [X], {}),
        ("out of bounds", handmade.via_fast_scratch(64), [X], {"fast_scratch_size": 96}),
        ("limit reached", handmade.payload([0x4100, 0], config=handmade.U85), [X], {}),  # a loop
        ("unknown command", handmade.payload([0xFF]), [X], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_failure_has_its_cause(cause: str, data: bytes, inputs: Any, options: Any) -> None:
    with pytest.raises(ExecutionError, match=f"^{cause}: .") as raised:
        run_payload(data, inputs, **options)
    assert pickle.loads(pickle.dumps(raised.value)).cause == cause


def test_options_that_fit_the_stream_are_accepted() -> None:
    data = handmade.via_fast_scratch(64)
    (output,) = run_payload(data, [X], target="ethos-u65-256", fast_scratch_size=112)
    assert output.ravel().tolist() == X.tolist()
    with pytest.raises(ValueError, match="ethos-u85-2048"):
        run_payload(data, [X], target="u65")


def test_a_library_that_does_not_load_is_no_execution_error(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "broken.so").write_text("not a library")
    monkeypatch.setattr(library, "library_path", lambda: tmp_path / "broken.so")
    library.library.cache_clear()
    with pytest.raises(EmulatorUnavailable, match=r"broken\.so"):
        run_payload(handmade.payload(), [X])


def test_running_a_payload_imports_neither_torch_nor_executorch() -> None:
    script = (
        "import sys, numpy, handmade, torch_ethosu.runtime as r\n"
        "r.run_payload(handmade.payload(), [numpy.zeros(48, 'int8')])\n"
        "sys.exit(' '.join({'torch', 'executorch'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent, check=True)


def write_raw(path: Path, **changes: Any) -> Path:
    """As Vela writes it with --separate-io-regions, through both kinds of scratch."""
    commands = copy((3, 0), (SCRATCH, 0), 48) + copy((0, 0), (FAST, 0), 48)
    commands += copy((SCRATCH, 0), (4, 16), 48)
    arrays = {
        "cmd_data": np.frombuffer(handmade.cop1(commands, handmade.U85), np.uint8),
        "weight_data": np.zeros(48, np.uint8),
        "scratch_size": 48,
        "scratch_fast_size": 48,
        "scratch_fast_shape": [48],
        "input_quantization": np.array([{}]),  # pickled, so it must not be read
    }
    for kind, region, offset in (("input", 3, 0), ("output", 4, 16)):
        arrays[f"{kind}_shape"], arrays[f"{kind}_elem_size"] = [[1, 1, 1, 1, 6, 8]], [1]
        arrays[f"{kind}_region"], arrays[f"{kind}_offset"] = [region], [offset]
    np.savez(path, **arrays | changes)
    return path


def test_run_vela_keeps_the_regions_apart(tmp_path: Path) -> None:
    (output,) = run_vela(write_raw(tmp_path / "a, b.npz"), [X])
    assert output.shape == (1, 1, 1, 1, 6, 8)
    assert output.ravel().tolist() == X.tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {"input_region": [9]},
        {"input_region": [1], "input_offset": [1]},
        {"output_offset": [-1]},
        {"output_elem_size": [3]},
        {"output_region": []},
        {"scratch_size": 1 << 40},
        {"scratch_size": "many"},
    ],
    ids=str,
)
def test_run_vela_refuses_a_damaged_description(tmp_path: Path, changes: Any) -> None:
    with pytest.raises(ExecutionError, match="is not Vela's raw output"):
        run_vela(write_raw(tmp_path / "raw.npz", **changes), [X])


def test_run_vela_refuses_other_files(tmp_path: Path) -> None:
    np.save(tmp_path / "array.npy", X)
    np.savez(tmp_path / "other.npz", x=X)
    (tmp_path / "cut.npz").write_bytes(write_raw(tmp_path / "raw.npz").read_bytes()[:900])
    for name in ("array.npy", "other.npz", "cut.npz"):
        with pytest.raises(ExecutionError, match=f"{name} is not Vela's raw output"):
            run_vela(tmp_path / name, [X])
