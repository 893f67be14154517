"""A step writes only the new rows of a cache, and the NPU reads the rest where it lies."""

import copy

import pytest
import torch
from helpers import TARGETS, U55, U85, Fn
from torch import nn

import torch_ethosu
from codegen import decoders, native
from torch_ethosu import runtime
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.runtime.commands import Commands
from torch_ethosu.runtime.payload import commands_and_weights
from torch_ethosu.runtime.pte import read_pte
from torch_ethosu.runtime.summary import summarize

pytestmark = pytest.mark.filterwarnings("error::torch_ethosu.FallbackWarning")
slow = pytest.mark.slow


def check(model, compiled, calls, folder, min_sqnr=24):
    """Compares the program with the float model, and the library with the program."""
    reference = copy.deepcopy(model)
    with torch.no_grad():
        for call in calls:
            assert sqnr_db(reference(*call), compiled(*call)) > min_sqnr
    native.check_against_executorch(compiled.pte, calls, folder)


def largest_npu_write(pte):
    """Returns the most bytes that one command writes to the scratch."""
    streams = (commands_and_weights(x.data)[0] for x in read_pte(pte).method().delegates)
    accesses = (row for stream in streams for row in Commands(stream).accesses())
    return max(x["end"] - x["start"] for x in accesses if x["writes"] and x["region"] == 1)


WRITES = [
    decoders.by_index_copy,
    decoders.by_index_put,
    decoders.from_the_end,
    decoders.by_slice,
    decoders.by_two_indices,
    decoders.by_scatter,
]


@pytest.mark.parametrize(
    ("write", "target"),
    [
        pytest.param(write, target, marks=() if (write, target) == (WRITES[2], U85) else slow)
        for write in WRITES
        for target in TARGETS
    ],
)
def test_a_step_writes_only_its_rows(write, target, tmp_path):
    model = decoders.Decoder(depth=2, context=128, write=write)
    compiled = decoders.compile_step(model, target)
    check(model, compiled, [model.call(at) for at in range(5)], tmp_path)
    one_cache = model.layers[0].keys.numel()
    assert decoders.bytes_written_by_the_cpu(compiled.pte, tmp_path) < one_cache / 4


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_longer_cache_adds_no_copies(target, tmp_path):
    models = [decoders.Decoder(width=64, depth=2, context=context) for context in (64, 512)]
    ptes = [decoders.compile_step(model, target).pte for model in models]
    short, long = (decoders.bytes_written_by_the_cpu(pte, tmp_path) for pte in ptes)
    assert long <= short + 2 * (512 - 64)  # the mask may be copied
    steps = [step for step in summarize(ptes[1]).cpu_steps if "aten::" in step.operator]
    assert [(step.operator, step.size) for step in steps] == [("aten::index_put_", 64)] * 4
    assert largest_npu_write(ptes[1]) < models[1].layers[0].keys.numel() / 3
    sizes = torch_ethosu.save_library(ptes[1], tmp_path)
    assert sizes.state == 4 * 512 * 64 and sizes.arena < 1.2 * sizes.state


def before_and_after(m, x, at):
    before = m.cache.sum(1)
    m.cache[:, at] = m.fc(x)
    return m.cache.amax(1) - before / 8


def old_value_read_last(m, x, at):
    old = m.cache.clone()
    m.cache[:, at] = m.fc(x)
    return m.cache * 2 - old


def twice(m, x, at):
    m.cache[:, at] = m.fc(x)
    m.cache[:, at + 1] = m.fc(m.cache.amax(1, keepdim=True))
    return m.cache


def broadcast_at_a_matrix_of_positions(m, x, at):
    m.cache[:, torch.stack([at, at + 8])] = m.fc(x)[0, 0]
    return m.cache.tanh()


def product_and_result(m, x, at):
    m.cache[:, at] = m.fc(x)
    return torch.cat([torch.cat([x, x], 2) @ m.cache / 4, m.cache], 1)


def shared_view(m, x, at):
    turned = x.transpose(1, 2)
    m.cache[:, at] = m.fc((turned * turned).transpose(1, 2))
    return m.cache.transpose(1, 2) + turned


@pytest.mark.parametrize(
    "forward",
    [
        old_value_read_last,
        *(
            pytest.param(each, marks=slow)
            for each in (
                before_and_after,
                twice,
                broadcast_at_a_matrix_of_positions,
                product_and_result,
                shared_view,
            )
        ),
    ],
)
def test_each_reader_sees_the_value_of_its_time(forward, tmp_path):
    torch.manual_seed(0)
    model = Fn(forward, fc=nn.Linear(32, 32), cache=torch.randn(1, 64, 32) / 2)
    calls = [(torch.randn(1, 1, 32), torch.tensor([at % 5])) for at in range(24)]
    compiled = torch_ethosu.compile(
        model, calls[0], U85, calibration=calls[4:], plain_calibration=True
    )
    assert any("index_put" in name for name in read_pte(compiled.pte).method().cpu_operators)
    check(model, compiled, calls[:4], tmp_path)


@slow
def test_a_position_past_the_end_is_an_error(tmp_path):
    model = decoders.Decoder()
    pte, calls = decoders.compile_step(model, U55).pte, [model.call(model.context)]
    with pytest.raises(runtime.ExecutionError, match="out of range"):
        runtime.run(pte, calls[0])
    assert native.run(native.build_runner(pte, tmp_path), pte, calls)[0] == 5


@slow
@pytest.mark.parametrize("target", TARGETS)
def test_hugging_faces_static_cache(target, tmp_path):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads)).eval()
    llama.generation_config = transformers.GenerationConfig(
        cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 256}
    )
    llama.generation_config.use_cache = True
    model = Fn(
        lambda m, ids, at: m.llama(input_ids=ids, cache_position=at),
        llama=TorchExportableModuleWithStaticCache(llama),
    )
    calls = [(torch.randint(64, (1, 1)), torch.tensor([at % 8])) for at in range(24)]
    compiled = torch_ethosu.compile(
        model, calls[0], target, calibration=calls[8:], plain_calibration=True
    )
    check(model, compiled, calls[:8], tmp_path, min_sqnr=20)
    one_cache = 256 * 32
    assert decoders.bytes_written_by_the_cpu(compiled.pte, tmp_path) < one_cache / 4
    if target == U85:
        assert largest_npu_write(compiled.pte) < one_cache
