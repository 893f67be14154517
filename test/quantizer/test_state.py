"""Buffers that a model writes: stored quantized, with their initial value, kept between calls."""

import pytest
import torch
from helpers import U55, U85, Fn
from steps import INT8, INT16, cpu_operators, lowered, quantized, quantizer
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from torch_ethosu import quantize_io, runtime, testing
from torch_ethosu._support.sqnr import sqnr_db


def by_index_copy(m, x, at):
    return m.cache.index_copy_(1, at, m.fc(x)) * 2


def by_index_put(m, x, at):
    m.cache[:, at] = m.fc(x)
    return m.cache.sum(1)


def by_slice(m, x, _):
    m.cache[:, :-1] = m.cache[:, 1:].clone()
    m.cache[:, -1:] = m.fc(x)
    return m.cache.tanh()


def by_adding(m, x, _):
    before = m.cache * 2
    m.cache.add_(m.fc(x))
    return before


def by_assignment(m, x, _):
    m.cache.copy_(m.cache * 0.5 + m.fc(x))
    return m.cache


def by_history(m, x, _):
    window = torch.cat([m.cache, x], 1)
    m.cache.copy_(window[:, 1:])
    return m.fc(window)


WRITES = [by_index_copy, by_index_put, by_slice, by_adding, by_assignment, by_history]
WAYS = [(U55, INT8, True), (U85, INT8, False), (U55, INT16, False), (U85, INT16, True)]


def stateful(write):
    return Fn(write, fc=nn.Linear(8, 8), cache=torch.linspace(-1, 2, 32).reshape(1, 4, 8))


def five_calls():
    return [(torch.randn(1, 1, 8), torch.tensor([at])) for at in (0, 2, 1, 3, 2)]


@pytest.mark.parametrize(
    ("write", "target", "config", "fold_quantize"),
    [
        pytest.param(
            write,
            *way,
            id=f"{write.__name__}-{index}",
            marks=() if index == row % 4 else pytest.mark.slow,
        )
        for row, write in enumerate(WRITES)
        for index, way in enumerate(WAYS)
    ],
)
def test_state_lasts_from_call_to_call(write, target, config, fold_quantize):
    calls = five_calls()
    testing.check(
        stateful(write),
        calls[0],
        target,
        config=config,
        calibration=calls,
        fold_quantize=fold_quantize,
        min_sqnr=30,
    )


@pytest.mark.parametrize("write", [by_index_copy, by_adding, by_history])
def test_the_cpu_never_converts_the_state(write):
    calls = [(x, at.int() if write is not by_index_copy else at) for x, at in five_calls()]
    program, _ = quantize_io(quantized(stateful(write), calls[0], calibration=calls))
    assert not [name for name in cpu_operators(lowered(program)) if "quantize" in name]


def test_a_counter_and_a_buffer_that_is_not_persistent():
    def forward(m, x):
        m.count += 1
        m.peak.copy_(torch.maximum(m.peak, x))
        return m.count * 2, m.peak - x

    model = Fn(forward, count=torch.tensor(5))
    model.register_buffer("peak", torch.full((16,), 0.5), persistent=False)
    calls = [[torch.randn(16)] for _ in range(3)]
    result = testing.check(model, calls[0], calibration=calls)
    assert [int(count) for count, _ in result.outputs] == [12, 14, 16]


def test_calibrating_by_hand_without_no_grad():
    model, calls = stateful(by_adding), five_calls()
    initial = model.cache.clone()
    prepared = prepare_pt2e(torch.export.export(model, calls[0]).module(), quantizer())
    for call in calls:
        prepared(*call)
    model.cache.copy_(initial)
    program = runtime.load(lowered(torch.export.export(convert_pt2e(prepared), calls[0])))
    model.cache.copy_(initial)
    with torch.no_grad():
        assert all(sqnr_db(model(*call), program(*call)[0]) > 30 for call in calls)


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, U85])
def test_hugging_faces_static_cache(target):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
    )
    llama = transformers.LlamaForCausalLM(config).eval()
    llama.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 8},
    )
    model = Fn(
        lambda m, ids, at: m.llama(input_ids=ids, cache_position=at),
        llama=TorchExportableModuleWithStaticCache(llama),
    )
    calls = [(torch.randint(64, (1, 1)), torch.tensor([at])) for at in range(8)]
    testing.check(model, calls[0], target, calibration=calls, min_sqnr=22)
