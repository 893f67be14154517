"""The delegate's events, in an ETDump that ExecuTorch's own runtime writes."""

import pytest
import torch
from executorch.devtools import Inspector
from executorch.devtools.etdump.serialize import deserialize_from_etdump_flatcc
from executorch.runtime import Runtime

import torch_ethosu

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch_ethosu.FallbackWarning", "ignore:Output Buffer not found"
)
PHASES = ["ethosu.copy_inputs", "ethosu.npu", "ethosu.copy_outputs"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the ETRecord of a program with two delegates, and the ETDump of two calls."""
    folder, x = tmp_path_factory.mktemp("etdump"), torch.randn(16, 8)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
    options = {"plain_calibration": True, "keep_on_cpu": ["1"], "generate_etrecord": True}
    compiled = torch_ethosu.compile(model.eval(), x[:1], calibration=x, **options)
    compiled.save_etrecord(folder / "record.bin")
    torch_ethosu.runtime.register()
    program = Runtime.get().load_program(compiled.pte, enable_etdump=True, debug_buffer_size=4096)
    method = program.load_method("forward")
    for row in x[:2].split(1):
        assert torch.equal(method.execute([row])[0], compiled(row))
    program.write_etdump_result_to_file(str(folder / "dump.etdp"), str(folder / "debug.bin"))
    return folder


def test_each_delegate_call_holds_its_three_phases_in_order(folder):
    dump = deserialize_from_etdump_flatcc((folder / "dump.etdp").read_bytes())
    events = [each.profile_event for run in dump.run_data for each in run.events]
    calls = [each for each in events if each and each.name == "DELEGATE_CALL"]
    phases = [each for each in events if each and each.delegate_debug_id_str]
    assert len(calls) == 4
    assert [each.delegate_debug_id_str for each in phases] == 4 * PHASES
    for index, call in enumerate(calls):
        own = phases[3 * index : 3 * index + 3]
        times = [time for each in own for time in (each.start_time, each.end_time)]
        assert call.start_time <= times[0] < times[-1] <= call.end_time and times == sorted(times)
        assert {each.instruction_id for each in own} == {call.instruction_id}


@pytest.mark.parametrize("has_record", [False, True])
def test_the_inspector_shows_them(folder, has_record):
    record = str(folder / "record.bin") if has_record else None
    blocks = Inspector(str(folder / "dump.etdp"), etrecord=record).event_blocks
    events = [each for block in blocks for each in block.events if each.is_delegated_op]
    assert [(each.name, len(each.perf_data.raw)) for each in events] == 2 * [(x, 2) for x in PHASES]
