import pytest
import torch
from helpers import TARGETS, U55, Fn
from torch import nn

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.runtime.pte import read_pte


def bottleneck():
    layers = [
        nn.Conv2d(8, 64, 1),
        nn.ReLU(),
        nn.Conv2d(64, 64, 3, 2, 1, groups=64),
        nn.ReLU(),
        nn.Conv2d(64, 8, 1),
    ]
    return nn.Sequential(*layers).eval(), torch.randn(1, 8, 24, 24).contiguous(
        memory_format=torch.channels_last
    )


def lowered(net, x, target=U55, **options):
    program = torch_ethosu.compile(net, (x,), target, calibration=[(x,)], **options)
    (delegate,) = read_pte(program.pte).method().delegates
    return program, delegate


@pytest.mark.parametrize("target", TARGETS)
def test_a_limit_is_kept_and_changes_no_result(target):
    net, x = bottleneck()
    fastest, roomy = lowered(net, x, target)
    limit = roomy.payload.scratch_size * 2 // 3
    fitted, tight = lowered(net, x, target, sram_limit=limit)
    smallest, least = lowered(net, x, target, optimize="size")
    assert least.payload.scratch_size <= tight.payload.scratch_size <= limit
    assert torch.equal(fastest(x), fitted(x)) and torch.equal(fastest(x), smallest(x))


def test_an_impossible_limit_names_the_least_that_would_do_and_the_layers():
    net, x = bottleneck()
    with pytest.raises(
        torch_ethosu.SramLimitError, match=r"(?s)sram_limit is 1,000.*conv2d.*module '\d'"
    ) as failure:
        lowered(net, x, sram_limit=1000)
    assert (
        lowered(net, x, sram_limit=failure.value.least)[1].payload.scratch_size
        <= failure.value.least
    )


def test_with_dedicated_sram_the_limit_is_on_the_cache_whose_size_is_recorded():
    net, x = bottleneck()
    assert lowered(net, x, "ethos-u65-256")[1].fast_scratch_size > 16_000
    assert 0 < lowered(net, x, "ethos-u65-256", sram_limit=16_000)[1].fast_scratch_size <= 16_000


def test_fewer_weight_bits_trade_accuracy_for_flash():
    net, x = nn.Linear(256, 128).eval(), torch.randn(4, 256)
    programs = [lowered(net, x, weight_bits=bits)[0] for bits in (8, 6, 4)]
    sizes = [len(program.pte) for program in programs]
    figures = [sqnr_db(net(x).detach(), program(x)) for program in programs]
    assert sizes[1] < 0.85 * sizes[0] and sizes[2] < 0.62 * sizes[0]
    assert figures[0] > figures[1] > 31 > figures[2] > 20


def test_a_limit_makes_the_u55_multiply_half_of_the_heads_at_a_time():
    model, x = Fn(lambda q, k: q @ k.transpose(1, 2)), torch.randn(4, 16, 128)
    options = {"calibration": [(x, x.flip(1))], "target": U55}
    whole = torch_ethosu.compile(model, (x, x.flip(1)), **options)
    limit = int(0.9 * whole.report().memory.sram_peak)
    halved = torch_ethosu.compile(model, (x, x.flip(1)), sram_limit=limit, **options)
    assert halved.report().memory.sram_peak <= limit
    assert torch.equal(halved(x, x.flip(1)), whole(x, x.flip(1)))
