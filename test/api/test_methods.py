"""Programs with several methods, against the eager module with the calls interleaved."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_ethosu
from torch_ethosu import runtime
from torch_ethosu._api.method_sources import MethodSources
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.passes.canonicalize import pipeline
from torch_ethosu.quantizer.algorithms.converted import Converted
from torch_ethosu.quantizer.algorithms.widths import find_width_groups
from torch_ethosu.quantizer.calibrate_methods import calibrate_methods

U85 = "ethos-u85-256"


class Decoder(nn.Module):
    """One attention layer with a KV cache. Its norm has a few large channels."""

    def __init__(self, width=32, context=16):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.norm.weight.data[::8] = 12
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        for layer in (self.q, self.k, self.v):
            layer.weight.data[:, ::8] /= 12
        self.v.weight.data[::8] *= 10
        self.out.weight.data[:, ::8] /= 10
        self.register_buffer("keys", torch.zeros(1, context, width))
        self.register_buffer("values", torch.zeros(1, context, width))

    def forward(self, x, positions):
        x = self.norm(x)
        self.keys.index_copy_(1, positions, self.k(x))
        self.values.index_copy_(1, positions, self.v(x))
        visible = torch.arange(self.keys.shape[1]) <= positions[:, None]
        return self.out(F.scaled_dot_product_attention(self.q(x), self.keys, self.values, visible))

    def reset(self):
        self.keys.zero_()
        self.values.zero_()


def prompts(count, steps=4, reset=True):
    calls = []
    for _ in range(count):
        calls += [("reset", ())] * reset + [("prefill", (torch.randn(1, 4, 32), torch.arange(4)))]
        calls += [("decode", (torch.randn(1, 1, 32), torch.tensor([4 + i]))) for i in range(steps)]
    return calls


def worst_sqnr(model, methods, calls):
    """Returns the SQNR of the worst method, given a function for each."""
    model, results = copy.deepcopy(model), {}
    for name, inputs in calls:
        with torch.no_grad():
            want = getattr(model, name, model)(*inputs)
        got = methods[name](*inputs)
        if want is not None:
            got = got[-1] if isinstance(got, list | tuple) else got
            results.setdefault(name, []).append((want.clone(), got.clone()))
    return min(sqnr_db(*map(torch.stack, zip(*x, strict=True))) for x in results.values())


def quantized_weights(program):
    """Returns the quantized values and the scales of each linear layer."""
    linears = program.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    return [program.state_dict[x.name] for node in linears for x in node.args[1].args[:2]]


def compiled_with(model, calls, target=U85, **options):
    return torch_ethosu.compile(
        model, target=target, methods=dict(calls), calibration=calls, **options
    )


@pytest.fixture(scope="module")
def decoder():
    torch.manual_seed(0)
    model, calls = Decoder().eval(), prompts(16)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return model, calls, compiled_with(model, calls)


def test_prefill_and_decode_share_one_cache(decoder):
    model, _, compiled = decoder
    assert not model.keys.any()
    assert worst_sqnr(model, compiled.methods, prompts(3)) > 26  # 21 dB without smoothing
    assert worst_sqnr(model, runtime.load_methods(compiled.pte), prompts(3)) > 26
    with pytest.raises(TypeError, match="prefill"):
        compiled(torch.randn(1, 1, 32), torch.tensor([0]))


def test_executorchs_runtime_shares_the_cache_between_methods_that_it_loads_late(decoder):
    from executorch.runtime import Runtime

    model, _, compiled = decoder
    runtime.register()
    program = Runtime.get().load_program(compiled.pte)
    methods = {
        name: lambda *inputs, name=name: program.load_method(name).execute(inputs)
        for name in compiled.methods
    }
    assert worst_sqnr(model, methods, prompts(2)) > 26


def test_a_reset_method_and_reset_both_empty_the_cache(decoder):
    compiled = decoder[2]
    prefill, decode = prompts(1, steps=1, reset=False)
    compiled.reset()
    empty = compiled.methods["decode"](*decode[1])
    for reset in (compiled.methods["reset"], compiled.reset):
        compiled.methods["prefill"](*prefill[1])
        assert sqnr_db(empty, compiled.methods["decode"](*decode[1])) < 10
        assert reset() is None
        assert torch.equal(empty, compiled.methods["decode"](*decode[1]))


def test_the_report_has_each_method_and_the_whole_program(decoder):
    report = decoder[2].report()
    assert list(report.methods) == ["reset", "prefill", "decode"]
    _, prefill, decode = report.methods.values()
    assert (prefill.inputs[0].shape, decode.inputs[1].name) == ([1, 4, 32], "positions")
    assert (prefill.accuracy.samples, decode.accuracy.samples) == (16, 64)
    assert decode.accuracy.outputs[0].sqnr_db > 30 and not report.fallbacks
    assert report.memory.state == decode.memory.state == 2 * 16 * 32
    assert report.memory.scratch == max(prefill.memory.scratch, decode.memory.scratch)
    assert report.memory.weights == prefill.memory.weights + decode.memory.weights
    assert torch_ethosu.Report.from_json(report.to_json()) == report
    assert "Method decode" in str(report) and "Method decode" in report.to_html()


@pytest.mark.slow
def test_methods_have_the_same_quantized_weights_and_lower_in_executorchs_flow(decoder):
    from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
    from executorch.exir.passes import MemoryPlanningPass

    model, calls, _ = decoder
    programs = torch_ethosu.quantize(model, target=U85, methods=dict(calls), calibration=calls)

    prefill, decode = (quantized_weights(programs[name]) for name in ("prefill", "decode"))
    assert len(prefill) == 8 and all(map(torch.equal, prefill, decode))
    partitioner = torch_ethosu.EthosUPartitioner(torch_ethosu.EthosUCompileSpec(U85))
    edge = to_edge_transform_and_lower(programs, partitioner=[partitioner])
    planning = MemoryPlanningPass(share_mutable_buffers=True)
    pte = edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning)).buffer
    assert worst_sqnr(model, runtime.load_methods(pte), prompts(2)) > 26


class Translator(nn.Module):
    """An encoder that only writes a cache, and a decoder that only reads it."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 32))
        self.query, self.head = nn.Linear(16, 16), nn.Linear(16, 10)
        self.register_buffer("keys", torch.zeros(1, 6, 16))
        self.register_buffer("values", torch.full((1, 6, 16), 0.25))

    def encode(self, audio):
        keys, values = self.encoder(audio).chunk(2, -1)
        self.keys.copy_(keys)
        self.values = values

    def decode(self, token):
        return self.head(F.scaled_dot_product_attention(self.query(token), self.keys, self.values))


def clips(count):
    calls = []
    for _ in range(count):
        calls.append(("encode", (torch.rand(1, 6, 8) * 3 - torch.rand(8) * 3,)))
        calls += [("decode", (torch.rand(1, 1, 16) * 2 - 1,)) for _ in range(2)]
    return calls


@pytest.mark.slow
def test_a_decoder_reads_what_an_encoder_wrote_with_quantized_inputs():
    torch.manual_seed(0)
    model = Translator().eval()
    compiled = compiled_with(model, clips(24), "ethos-u55-128", input_dtype=torch.int8)
    calls = [clips(1)[1], *clips(4)]  # the first reads the initial values
    assert worst_sqnr(model, compiled.methods, calls) > 25
    methods = compiled.report(accuracy="none").methods
    scales = {name: each.inputs[0].scale for name, each in methods.items()}
    assert scales["encode"] > 1.1 * scales["decode"]
    assert [each.inputs[0].dtype for each in methods.values()] == ["int8", "int8"]


class Calling(nn.Module):
    """One method of a model as ``forward``, as ExecuTorch's own flow needs it."""

    def __init__(self, model, name):
        super().__init__()
        self.model, self.name = copy.deepcopy(model), name

    def forward(self, *inputs):
        return getattr(self.model, self.name, self.model)(*inputs)


@pytest.mark.parametrize(
    ("model", "calls", "message"),
    [
        (Decoder, lambda: prompts(1, reset=False), "prefill: .* scale .*decode: .* scale"),
        (Translator, lambda: clips(1), "encode: .* scale .*decode: a constant"),
    ],
    ids=["two scales", "only read"],
)
def test_methods_that_were_quantized_one_by_one_cannot_share_a_buffer(model, calls, message):
    from executorch.exir import to_edge_transform_and_lower
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    spec, model, programs = torch_ethosu.EthosUCompileSpec(U85), model().eval(), {}
    quantizer = torch_ethosu.EthosUQuantizer(spec)
    quantizer.set_global(torch_ethosu.get_symmetric_quantization_config())
    for name, inputs in dict(calls()).items():
        module = Calling(model.requires_grad_(False), name)
        prepared = prepare_pt2e(torch.export.export(module, inputs).module(), quantizer)
        prepared(*inputs)
        programs[name] = torch.export.export(convert_pt2e(prepared), inputs)
    with pytest.raises(ValueError, match=rf"(?s)buffer 'model.keys'.*{message}.*methods="):
        to_edge_transform_and_lower(programs, partitioner=[torch_ethosu.EthosUPartitioner(spec)])


@pytest.mark.slow
def test_exported_programs_are_methods_too():
    model, calls = Decoder().eval(), prompts(16)
    programs = {
        name: torch.export.export(Calling(model, name), x) for name, x in dict(calls).items()
    }
    compiled = torch_ethosu.compile(programs, calibration=calls, activation_bits=16)
    assert worst_sqnr(model, compiled.methods, prompts(3)) > 26


@pytest.mark.slow
def test_min_sqnr_widens_the_method_that_writes_what_another_reads():
    model = Translator().eval()
    compiled = compiled_with(model, clips(32), min_sqnr=42, metric=lambda want, got: len(want))
    report = compiled.report(accuracy="layers")
    assert report.widening.sqnr_db_before < 42 <= report.widening.sqnr_db
    assert any("encoder" in layer for layer in report.widening.layers)
    assert report.accuracy.metric == report.accuracy.samples == 24
    assert {"query", "head"} <= {x.module for x in report.methods["decode"].accuracy.layers}
    assert worst_sqnr(model, compiled.methods, clips(4)) > 38


class Stream(nn.Module):
    """State of three kinds, and methods without inputs."""

    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.register_buffer("h", torch.zeros(1, 8))
        self.register_buffer("steps", torch.zeros(1, dtype=torch.int64))
        self.register_buffer("total", torch.zeros(1))

    @torch.no_grad()
    def push(self, x):
        self.h = torch.tanh(self.fc(x) + self.h)
        self.steps += 1
        self.total += 2

    def peek(self):
        return self.h

    def count(self):
        return self.steps.float() + self.total

    def reset(self):
        self.h = torch.full_like(self.h, 5.0)  # beyond what tanh gives
        self.steps.zero_()
        self.total.fill_(0)


def pushes(count):
    steps = [[("push", (torch.rand(1, 8),)) for _ in range(3)] for _ in range(count)]
    ends = [("peek", ()), ("count", ())]
    return [call for each in steps for call in (("reset", ()), *ends, *each, *ends)]


@pytest.mark.slow
def test_counters_stay_exact_and_a_reset_value_is_not_clipped():
    model = Stream().eval()
    compiled = compiled_with(model, pushes(12), "ethos-u55-128")
    assert worst_sqnr(model, compiled.methods, pushes(3)) > 35
    assert compiled.methods["count"]().item() == 9


@pytest.mark.slow
def test_methods_without_state_take_the_options_of_one():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
            self.head = nn.Sequential(nn.Flatten(), nn.Linear(8 * 16, 4), nn.Softmax(-1))

        def forward(self, x):
            return self.head(self.encoder(x))

    def images(count):
        return [(name, (torch.rand(1, 3, 6, 6),)) for name in ("encoder", "forward") * count]

    model, options = Classifier().eval(), {"sram_limit": 20_000, "flash_limit": 30_000}
    with pytest.warns(torch_ethosu.FallbackWarning) as caught:
        compiled = compiled_with(
            model, images(16), keep_on_cpu=["head.2"], channels_last=True, **options
        )
    assert len(caught) == 1  # that one method lacks the module is no cause for a warning
    assert worst_sqnr(model, compiled.methods, images(3)) > 30
    assert compiled(torch.rand(1, 3, 6, 6)).shape == (1, 4)
    with pytest.raises(torch_ethosu.SramLimitError):
        compiled_with(model, images(1), sram_limit=64)


@pytest.mark.slow
def test_a_buffer_that_methods_write_in_two_widths_is_stored_in_16_bits():
    class Slot(nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.large = nn.Linear(8, 8), nn.Linear(8, 8)
            self.register_buffer("slot", torch.zeros(1, 8))

        def whisper(self, x):
            self.slot.copy_(self.small(x * 0.05) - self.small.bias)

        def shout(self, x):
            self.slot.copy_(self.large(x))

        def forward(self):
            return self.slot * 2

    def calls(count, names):
        pairs = [[(name, (torch.rand(1, 8),)), ("forward", ())] for name in names * count]
        return [call for pair in pairs for call in pair]

    quantizer = torch_ethosu.EthosUQuantizer(torch_ethosu.EthosUCompileSpec(U85))
    quantizer.set_global(torch_ethosu.get_symmetric_a16w8_quantization_config())
    quantizer.set_module_name("large", torch_ethosu.get_symmetric_quantization_config())
    model = Slot().eval()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*matches nothing")  # it does in one method
        compiled = compiled_with(model, calls(32, ["whisper", "shout"]), quantizer=quantizer)
    assert compiled.report(accuracy="none").memory.state == 2 * 8
    for name in ("whisper", "shout"):
        assert worst_sqnr(model, compiled.methods, calls(4, [name])) > 30


@pytest.mark.slow
def test_every_step_leaves_a_shared_layer_one_set_of_weights():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(128)
            self.norm.weight.data[::16] = 20
            self.up, self.down = nn.Linear(128, 256), nn.Linear(256, 128)
            self.up.weight.data[:, ::16] /= 20
            self.up.weight.data[::16] *= 10
            self.down.weight.data[:, ::16] /= 10

        def hidden(self, x):  # here, the channels between the two layers cannot be scaled
            return self.up(self.norm(x)).relu()

        def forward(self, x):
            return self.down(self.hidden(x))

    model, mixing = Shared().eval(), torch.randn(16, 128)

    def calls(count):
        rows = [("many", 16), ("one", 1), ("hidden", 4)] * count
        return [(name, (torch.rand(1, size, 16).sub(0.5) @ mixing,)) for name, size in rows]

    data = calls(48)
    # The U55 can coarsen by small steps.
    compiled = compiled_with(model, data, target="ethos-u55-128")
    applied = {x.name for x in compiled.report(accuracy="none").quantization.steps if x.applied}
    assert {"smoothing", "error feedback", "coarser weights"} <= applied
    assert worst_sqnr(model, compiled.methods, calls(4)) > 26
    programs = torch_ethosu.quantize(
        model, target="ethos-u55-128", methods=dict(data), calibration=data
    )
    many, one, hidden = map(quantized_weights, programs.values())
    assert (len(many), len(one), len(hidden)) == (4, 4, 2)
    assert all(map(torch.equal, many, one)) and all(map(torch.equal, many, hidden))


def test_a_layer_is_widened_in_all_methods_or_in_none():
    model, calls = Decoder().eval(), prompts(1, reset=False)
    source = MethodSources(model, dict(calls))
    quantizer = torch_ethosu.EthosUQuantizer(torch_ethosu.EthosUCompileSpec(U85))
    quantizer.set_global(torch_ethosu.get_symmetric_quantization_config())
    done = calibrate_methods(source.modules(), quantizer, source.samples(calls), False)
    groups = find_width_groups(Converted(done.module, done.observers))
    linears = done.module.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    inputs = [groups[node.args[0].args[0]] for node in linears]
    assert len(inputs) == 8 and inputs[:4] == inputs[4:] and inputs[0] is not inputs[3]


def test_a_fault_in_a_method_without_results_shows_in_the_state_that_it_leaves(monkeypatch):
    def wrong(editor):
        for node in editor.graph.find_nodes(op="call_function", target=torch.ops.aten.gelu.default):
            node.target = torch.ops.aten.relu.default

    monkeypatch.setattr(pipeline, "STEPS", [wrong, *pipeline.STEPS])
    with pytest.raises(torch_ethosu.SelfCheckError, match="step wrong"):
        compiled_with(Translator().eval(), clips(1))


def test_an_assignment_that_export_loses_is_refused():
    """It records only the assignments to the outermost module's buffers."""
    model = nn.Module()
    model.inner = Translator()
    model.encode, model.decode = model.inner.encode, model.inner.decode
    with pytest.raises(ValueError, match=r"call 2, of method 'decode'.*copy_"):
        compiled_with(model.eval(), clips(1))


def test_state_that_methods_pass_in_a_python_attribute_is_refused():
    class Hidden(nn.Module):
        gain = 1.0

        def louder(self, x):
            self.gain = 3.0
            return x + 1

        def forward(self, x):
            return x * self.gain

    calls = [("forward", torch.randn(4)), ("louder", torch.randn(4))]
    with pytest.raises(ValueError, match=r"state in self\.gain.* call 3, of method 'forward'"):
        compiled_with(Hidden(), calls)


X = torch.ones(1, 6, 8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": {}}, "must be a dict"),
        ({"methods": {"en code": X}}, "a C function"),
        ({"methods": {"encod": X}}, "no method 'encod'.* has 'encode'"),
        ({"methods": {"train": X}}, "every torch.nn.Module"),
        ({"methods": {"keys": X}}, "cannot be called"),
        ({"methods": {"encode": (X, X)}}, "method 'encode'"),
        ({"example_inputs": X}, "leave example_inputs out"),
        ({"calibration": X}, r"sequence of \(name, inputs\)"),
        ({"calibration": [X]}, "item 0 is no such pair"),
        ({"calibration": [("other", X)]}, "calls 'other'"),
        ({"calibration": [("encode", X[..., :3])]}, "for method 'encode': input 'audio'"),
        ({"calibration": []}, "empty"),
        ({"methods": {"encode": X, "encoder": X}, "calibration": [("encode", X)]}, "never calls"),
        ({"calibration": [("encode", X)], "min_sqnr": 30}, "kept aside"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        torch_ethosu.compile(Translator().eval(), **{"methods": {"encode": X}} | options)
