"""The steps beyond plain calibration, the user's metric, and the flash limit."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from executorch.exir import to_edge_transform_and_lower
from helpers import Fn
from torch import nn

import torch_ethosu
from torch_ethosu._api.source import Source
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.quantizer.algorithms.cheap_widening import worth_their_cost
from torch_ethosu.quantizer.algorithms.codebook import Codebook
from torch_ethosu.quantizer.algorithms.converted import Converted
from torch_ethosu.quantizer.algorithms.layers import find_layers
from torch_ethosu.quantizer.algorithms.run import Run
from torch_ethosu.quantizer.algorithms.simulation import Simulation
from torch_ethosu.quantizer.algorithms.smoothing import Smoother
from torch_ethosu.quantizer.calibrate import calibrate
from torch_ethosu.quantizer.segments import SegmentSampler

pytestmark = pytest.mark.filterwarnings("ignore::torch_ethosu.AccuracyWarning")


def perceptron():
    """Returns a model, and calibration and test data whose features are correlated."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, 32)).eval()
    data = (torch.randn(28, 16, 6) @ torch.randn(6, 96) + 1).tanh()
    return model, data[:24], data[24:]


def build(model, data, **options):
    return torch_ethosu.compile(model, data[:1], calibration=data, **options)


@torch.no_grad()
def accuracy(compiled, model, data):
    return sqnr_db(model(data), torch.cat([compiled(x[None]) for x in data]))


def flash(compiled):
    return compiled.report(accuracy="none").memory.flash


def applied(compiled):
    steps = compiled.report(accuracy="none").quantization.steps
    return [step.name for step in steps if step.applied]


def test_spare_accuracy_becomes_smaller_weights_and_both_flows_get_them():
    model, data, unseen = perceptron()
    # With 16-bit activations the noise is the weights', so their rounding gains much to spend.
    plain, default = (
        build(model, data, activation_bits=16, plain_calibration=x) for x in (True, False)
    )
    assert applied(plain) == [] and "coarser weights" in applied(default)
    assert flash(default) < 0.97 * flash(plain)
    assert accuracy(default, model, unseen) > accuracy(plain, model, unseen)
    assert "coarser weights" in str(report := default.report())
    assert torch_ethosu.Report.from_json(report.to_json()) == report

    program = torch_ethosu.quantize(model, data[:1], calibration=data, activation_bits=16)
    partitioner = torch_ethosu.EthosUPartitioner(torch_ethosu.EthosUCompileSpec("ethos-u55-128"))
    pte = to_edge_transform_and_lower(program, partitioner=[partitioner]).to_executorch().buffer
    assert torch.equal(torch_ethosu.runtime.run(pte, [unseen[:1]])[0], default(unseen[:1]))


@pytest.mark.parametrize("way", ["weight_bits", "config"])
def test_four_bit_weights_gain(way):
    model, data, unseen = perceptron()
    config = torch_ethosu.get_symmetric_a8w4_quantization_config()
    options = {"quantizer": torch_ethosu.EthosUQuantizer(None).set_global(config)}
    options = options if way == "config" else {"weight_bits": 4}
    plain = build(model, data, plain_calibration=True, **options)
    default = build(model, data, **options)
    assert accuracy(default, model, unseen) > accuracy(plain, model, unseen) + 4
    assert flash(default) < 1.1 * flash(plain)


def test_few_or_repeated_samples_give_plain_calibration():
    model, data, _ = perceptron()
    data = data[:3].repeat(4, 1, 1)
    default = build(model, data)
    assert default.pte == build(model, data, plain_calibration=True).pte
    assert "6 different samples" in default.report(accuracy="none").quantization.skipped


def uneven(layer):
    """Gives a layer's or a norm's channels very different ranges and means."""
    with torch.no_grad():
        gains = torch.logspace(-1, 1, len(layer.weight))[torch.randperm(len(layer.weight))]
        layer.weight *= gains.reshape(-1, *[1] * (layer.weight.dim() - 1))
        if getattr(layer, "bias", None) is not None:
            layer.bias += gains * torch.randn_like(gains)
    return layer


def attention(self, x):
    q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    return self.out(F.scaled_dot_product_attention(q / 30, k, v).transpose(1, 2).flatten(2))


def post_norm(self, x):
    x = self.norm(x)
    return F.layer_norm(x + self.out(x), (16,))


def gated(self, x):
    return self.out(F.silu(self.qkv(x)[..., :16]) * self.up(x))


def cached(self, x):
    self.cache.index_copy_(1, (x[0, 0, :1] > 0).long(), self.up(x[:, :1]))
    return self.out(x[:, :, :2].softmax(-1) @ self.cache)


def separable(self, x):
    return self.out(self.depthwise(self.up(x).relu().mT).relu().mT)


@pytest.mark.parametrize("forward", [attention, post_norm, gated, cached, separable])
@torch.no_grad()
def test_smoothing_keeps_the_float_function(forward):
    torch.manual_seed(0)
    layers = {"norm": nn.LayerNorm(16), "qkv": nn.Linear(16, 48), "up": nn.Linear(16, 16)}
    layers |= {"depthwise": nn.Conv1d(16, 16, 3, padding=1, groups=16)}
    layers = {name: uneven(layer) for name, layer in layers.items()}
    module = Fn(forward, **layers, out=nn.Linear(16, 16), cache=torch.zeros(1, 2, 16))
    data = torch.randn(16, 1, 12, 16) + 5 * torch.randn(16)
    config = torch_ethosu.get_symmetric_quantization_config()
    quantizer = torch_ethosu.EthosUQuantizer(None).set_global(config)
    found = calibrate(Source(module, data[0]).module(), quantizer, zip(data), keep_segments=True)
    model = Converted(found.module, found.observers)
    weights, simulation = find_layers(model), Simulation(model, found.segments)
    output = next(iter(simulation.signal))

    def outputs():
        parts = []
        Run(model, False, [output]).show(simulation.held_out, True, lambda _, x: parts.append(x))
        return torch.cat(parts)

    before, smoother = outputs(), Smoother(simulation, weights)
    assert smoother.apply(smoother.smoothed + smoother.equalized)
    assert sqnr_db(before, outputs()) > 90


def test_smoothing_helps_a_norm_with_uneven_channels():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).eval()
    with torch.no_grad():
        model[1].weight[:, 0] = 0
    data, unseen = (torch.randn(count, 24, 32) + 60 * torch.eye(32)[0] for count in (16, 4))
    plain, default = build(model, data, plain_calibration=True), build(model, data)
    assert "smoothing" in applied(default)
    assert accuracy(default, model, unseen) > accuracy(plain, model, unseen) + 6


def test_cheap_tensors_do_not_use_up_the_budget_of_the_noisiest():
    gains, costs = {"cheap": 0.2, "noisiest": 0.7}, {"cheap": 0.05, "noisiest": 0.22}
    assert worth_their_cost(gains, costs, 1.0, lowest_db=10)[0] == ["noisiest"]
    assert worth_their_cost(gains, costs | {"noisiest": 0.3}, 1.0, lowest_db=10)[0] == ["cheap"]


def test_crops_of_one_photo_are_held_out_together():
    torch.manual_seed(0)
    photos, sampler = torch.rand(6, 1, 3, 1, 1), SegmentSampler(torch.fx.Graph(), False)
    for index in range(12):
        sampler.add([photos[index % 6] + 0.01 * torch.randn(1, 3, 8, 8)], dict)
    held = [each.held[0] for each in sampler.segments()]
    assert 2 <= sum(held) <= 4 and held[:6] == held[6:]


def test_pruned_weights_stay_zero():
    model, data, _ = perceptron()
    with torch.no_grad():
        model[0].weight[:, ::2] = 0
    stored = torch_ethosu.quantize(model, data[:1], calibration=data).state_dict.values()
    (weight,) = [x for x in stored if x.shape == (96, 96)]
    assert weight[:, 1::2].any() and not weight[:, ::2].any()


@pytest.mark.parametrize("stateful", [False, True])
def test_a_bounded_part_of_all_the_data_is_kept(stateful):
    sampler = SegmentSampler(torch.fx.Graph(), stateful)
    for index in range(5000):
        sampler.add([torch.tensor(index)], dict)
    kept = [int(x) for each in sampler.segments() for (x,) in each.samples]
    assert 100 < len(kept) <= 512 and kept[0] == 0 and kept[-1] > 4000


@pytest.mark.slow
def test_flash_limit_gives_what_just_fits_or_names_the_least():
    model, data, unseen = perceptron()
    fitted = build(model, data, flash_limit=9000)
    uniform = build(model, data, weight_bits=5, plain_calibration=True)
    assert 8500 < flash(fitted) <= 9000 < flash(uniform)
    assert accuracy(fitted, model, unseen) > accuracy(uniform, model, unseen) + 3
    with pytest.raises(torch_ethosu.FlashLimitError, match="limit of 100 bytes") as caught:
        build(model, data, flash_limit=100)
    least = pickle.loads(pickle.dumps(caught.value)).least
    assert flash(build(model, data, flash_limit=least)) <= least < 6000


def largest_error(want, got):
    return -max(float((a[0] - b[0]).abs().max()) for a, b in zip(want, got, strict=True))


@pytest.mark.slow
def test_slack_above_a_floor_is_spent_on_speed():
    model, data, _ = perceptron()
    report = build(model, data, min_sqnr=25).report()
    assert 25 <= report.accuracy.outputs[0].sqnr_db < 27
    assert report.cycles < 0.8 * report.widening.cycles_before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("floor", "step"), [(-0.003, "16-bit tensors"), (-0.08, "coarser weights")]
)
def test_a_floor_for_the_metric_is_met(floor, step):
    model, data, _ = perceptron()
    compiled = build(model, data, metric=largest_error, min_metric=floor)
    report = compiled.report()
    assert floor <= report.accuracy.metric < floor / 3 and step in applied(compiled)
    assert f"(at least {floor})" in str(report)


def test_a_missed_floor_carries_the_best_program():
    model, data, _ = perceptron()
    with pytest.raises(torch_ethosu.AccuracyError, match="min_metric of 0 cannot") as caught:
        build(model, data, metric=largest_error, min_metric=0)
    error, copy = caught.value, pickle.loads(pickle.dumps(caught.value))
    assert error.compiled.report().accuracy.metric == error.best_metric == copy.best_metric
    assert (copy.pte, copy.compiled, str(copy)) == (error.compiled.pte, None, str(error))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_metric": 1}, "give that function"),
        ({"metric": 3}, "must be a function"),
        ({"metric": lambda *_: "good", "min_metric": 1}, "must return one number"),
        ({"flash_limit": -1}, "flash_limit is -1"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build(nn.Linear(2, 2), torch.randn(4, 2), **options)


def test_the_u85_reads_compressed_weights_where_it_has_the_time():
    torch.manual_seed(0)
    model, data = nn.Conv2d(32, 32, 3), torch.randn(1, 32, 16, 16)
    options = {"target": "ethos-u85-256", "weight_bits": 6}
    own_choice = build(model, data, extra_flags=["--optimise=Performance"], **options)
    assert flash(build(model, data, **options)) < 0.9 * flash(own_choice)


def test_the_u85_gets_4_bit_weights_where_it_needs_its_fast_decoder():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 16)).eval()
    data, unseen = (torch.randn(136, 3) @ torch.randn(3, 256) + 4).split(128)
    plain = build(model, data, target="ethos-u85-256", plain_calibration=True)
    default = build(model, data, target="ethos-u85-256")
    assert flash(default) < 0.7 * flash(plain)
    assert accuracy(default, model, unseen) > accuracy(plain, model, unseen)


@pytest.mark.parametrize(("size", "is_small"), [(32, True), (1, False)])
def test_the_u85_waits_for_its_standard_decoder_only_if_that_is_a_small_share(size, is_small):
    torch.manual_seed(0)
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 256)]
    model, data = nn.Sequential(nn.Conv2d(16, 512, 1), *head), torch.randn(1, 16, size, size)
    options = {"target": "ethos-u85-256", "weight_bits": 5}
    own_choice = build(model, data, extra_flags=["--optimise=Performance"], **options)
    report = build(model, data, **options).report(accuracy="none")
    assert (report.memory.flash < flash(own_choice)) == is_small
    assert (0.01 < report.decoder_cycles / report.cycles < 0.12) == is_small
    assert ("--optimise=Performance saves them" in str(report)) == is_small
    assert own_choice.report(accuracy="none").decoder_cycles == 0


@pytest.mark.parametrize(
    ("draw", "least_db"),
    [(lambda *shape: torch.rand(shape) - 0.5, 23), (torch.randn, 19.3)],
    ids=["uniform", "normal"],
)
def test_a_codebook_comes_close_to_the_best_for_the_weights(draw, least_db):
    # The best quantizer with 15 values has 23.5 and 19.7 dB.
    torch.manual_seed(0)
    units = draw(64, 512)
    units *= 127 / units.abs().max()
    codebook = Codebook.fitted_to(units)
    whole = (units / codebook.scale).round().clamp(-127, 127)
    rounded = torch.from_numpy(codebook.nearest(whole.numpy()))
    assert len(rounded.unique()) == 15 and not rounded[whole == 0].any()
    assert sqnr_db(units, rounded * codebook.scale) > least_db


def test_a_result_below_30_db_gives_up_at_most_half_a_db():
    spent = []
    for seed in range(6):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(128, 96), nn.ReLU(), nn.Linear(96, 8)).eval()
        data = torch.randn(16, 4) @ torch.randn(4, 128) + 12 * torch.randn(128)
        model[2].bias.data -= model(data).mean(0).detach()
        step = build(model, data).report(accuracy="none").quantization.steps[-1]
        if step.name == "coarser weights" and step.applied and step.sqnr_db < 30:
            spent.append(step.sqnr_db_before - step.sqnr_db)
    assert len(spent) >= 2 and max(spent) <= 0.5, spent


def test_a_depthwise_layer_gets_the_nearby_scales_that_round_best():
    torch.manual_seed(0)
    model, data = nn.Conv2d(960, 960, 3, groups=960).eval(), torch.randn(12, 960, 8, 8)

    def error(**options):
        program = torch_ethosu.quantize(
            model, data[:1], calibration=data, activation_bits=16, **options
        )
        unseen = torch.randn(1, 960, 8, 8).clamp(-3, 3)
        return (program.module()(unseen)[0] - model(unseen)).square().mean()

    assert error() < 0.7 * error(plain_calibration=True)


def looped(self, x):
    def step(count, y):
        return count + 1, self.a(y).tanh()

    start = (x > 0).sum().clamp(max=1)
    return torch.while_loop(lambda count, _: count < 3, step, (start, x))[1]


AWKWARD = {
    "loop": looped,
    "integer_output": lambda self, x: self.b(self.a(x).relu()).argmax(-1),
    "bool_output": lambda self, x: self.a(x) > 0.1,
    "step_function": lambda self, x: self.b(x) + self.a(x).floor().mean(),
    "shared_weights": lambda self, x: self.a(self.a(x).relu()),
    "float_layer": lambda self, x: self.b(self.a(x).relu()),
    "root_of_zero": lambda self, x: self.b(self.a(x).relu().sqrt()),
    "mask_in_a_bias": lambda self, x: (self.a(x) - 1e9 * (torch.arange(96) < 9)).softmax(-1),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_models_get_no_worse(name):
    _, data, unseen = perceptron()
    model = Fn(AWKWARD[name], a=nn.Linear(96, 96), b=nn.Linear(96, 8))

    def error(**options):
        if name == "float_layer":
            config = torch_ethosu.get_symmetric_quantization_config()
            quantizer = torch_ethosu.EthosUQuantizer(None).set_global(config)
            options["quantizer"] = quantizer.set_module_name("b", None)
        run = torch_ethosu.quantize(model, data[:1], calibration=data[:12], **options).module()
        with torch.no_grad():
            errors = [run(x[None])[0].float() - model(x[None]).float() for x in unseen]
        errors = torch.stack(errors)
        return errors.count_nonzero() if name.endswith("_output") else errors.square().mean()

    plain = error(plain_calibration=True)
    # A count of flipped decisions varies by about its square root.
    assert error() <= (plain + 2 * (plain + 1).sqrt() if name.endswith("_output") else 1.15 * plain)
