import csv
import struct
from dataclasses import replace

import numpy as np
import pytest
from ethosu.vela import vela as vela_command

from torch_ethosu import runtime
from torch_ethosu.backends import tosa
from torch_ethosu.backends.stream import compiled, payload
from torch_ethosu.backends.vela import run as vela
from torch_ethosu.backends.vela.config import VelaConfig
from torch_ethosu.passes.ir import DType, Graph, build, evaluate, ops
from torch_ethosu.passes.ir.target import NPUS, Target

U55 = Target("u55", 128)
FLAGS = ["--optimise=Size", "--disable-cascading", "--tensor-allocator Greedy", "--verbose-all"]


def convolution(*unused):
    x = ops.INPUT(shape=(1, 14, 14, 32), dtype=DType.INT8)
    weights = np.random.default_rng(0).integers(-127, 128, (64, 3, 3, 32))
    return Graph((*unused, x), (build.rescale(build.accumulate(x, weights), DType.INT8, 1e-3),))


@pytest.mark.parametrize(("target", "flags"), [*((npu, []) for npu in NPUS), (U55, FLAGS)])
def test_the_dumped_flags_give_the_same_stream_from_velas_own_command(target, flags, tmp_path):
    config, flatbuffer = VelaConfig.load(target, flags=flags), tosa.serialize(convolution())
    stream = vela.compile_tosa(flatbuffer, config)
    (file := tmp_path / "net.tosa").write_bytes(flatbuffer)
    vela_command.main(
        [*config.command_line(), "--output-format=raw", f"--output-dir={tmp_path}", str(file)]
    )
    with np.load(tmp_path / "net_vela.npz") as raw:
        assert (stream.commands, stream.weights) == (
            raw["cmd_data"].tobytes(),
            raw["weight_data"].tobytes(),
        )
    (summary,) = csv.DictReader(next(tmp_path.glob("*summary*.csv")).read_text().splitlines())
    assert stream.cycles == int(float(summary["cycles_total"]))


def test_vela_prints_nothing_and_one_bad_job_spoils_no_other(capfd):
    config, good = VelaConfig.load(U55), tosa.serialize(convolution())
    first, bad, last = vela.compile_each([(good, config), (good[:200], config), (good, config)])
    assert isinstance(bad, vela.VelaError) and first.commands == last.commands
    assert capfd.readouterr() == ("", "")


def test_a_stream_that_lost_an_output_is_refused(monkeypatch):
    real = vela.compile_tosa
    monkeypatch.setattr(vela, "compile_tosa", lambda *job: replace(real(*job), outputs=[]))
    with pytest.raises(vela.VelaError, match=r"outputs \[\].*\[\(9216, 1\)\]"):
        compiled.build_stream(convolution(), VelaConfig.load(U55))


def test_an_input_that_vela_drops_keeps_its_place_in_the_payload():
    graph = convolution(ops.INPUT(shape=(5000,), dtype=DType.INT32))
    random = np.random.default_rng(1)
    inputs = [random.integers(-128, 128, x.shape).astype(x.dtype.numpy) for x in graph.inputs]
    (got,) = runtime.run_payload(compiled.build_stream(graph, VelaConfig.load(U55)).payload, inputs)
    np.testing.assert_array_equal(got.ravel(), evaluate(graph, inputs)[0].ravel())


def test_the_payload_has_the_seven_blocks_that_every_firmware_reads():
    data, names = (
        payload.pack(vela.compile_tosa(tosa.serialize(convolution()), VelaConfig.load(U55))),
        [],
    )
    while data:
        name, size = struct.unpack_from("<16sI", data)
        names.append(name.rstrip(b"\0").decode())
        data = data[32 + -(-size // 16) * 16 :]
    assert names == [
        "vela_bin_stream",
        "cmd_data",
        "weight_data",
        "scratch_size",
        "inputs",
        "outputs",
        "vela_end_stream",
    ]


def test_a_flag_that_vela_lacks_is_refused_with_those_that_it_has():
    with pytest.raises(ValueError, match=r"--fast.*--optimise"):
        VelaConfig.load(U55, flags=["--fast"])
