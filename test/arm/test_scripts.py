"""What scripts for the Arm backend do with its spec, flags, quantizer and configs."""

import copy
import dataclasses
import pickle
import warnings

import pytest
import torch
from executorch.exir import to_edge_transform_and_lower
from helpers import U55, U85, Fn
from steps import INT8, INT16, quantized, quantizer
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
from torchao.quantization.pt2e.quantizer import FixedQParamsQuantizationSpec

import torch_ethosu
from torch_ethosu._support.sqnr import sqnr_db
from torch_ethosu.backends.compile_spec import delegate_specs_of, settings_of
from torch_ethosu.backends.settings import Settings
from torch_ethosu.common.pipeline_config import ArmPassPipelineConfig, SoftmaxDecompositionConfig
from torch_ethosu.ethosu import EthosUCompileSpec, VelaExternalBlockPlacements
from torch_ethosu.quantizer import TOSAQuantizer, is_annotated
from torch_ethosu.quantizer.quantization_config import QuantizationConfig, TOSAQuantizationConfig
from torch_ethosu.scripts.cli import main
from torch_ethosu.tosa import TosaSpecification
from torch_ethosu.tosa.compile_spec import TosaCompileSpec
from torch_ethosu.util._factory import create_partitioner, create_quantizer

aten = torch.ops.aten
UINT8 = torch_ethosu.get_uint8_io_quantization_config()


def stored(spec):
    return Settings.decode(delegate_specs_of(spec))


def test_an_edit_of_compiler_flags_reaches_the_backend_and_no_copy():
    spec = EthosUCompileSpec(U85, extra_flags=["--disable-fwd"])
    earlier = copy.copy(spec)
    spec.compiler_flags.append("--optimise")
    spec.compiler_flags.append("Size")
    spec.compiler_flags += ["--memory-mode=Shared_Sram", "--tensor-allocator=Greedy"]
    spec.compiler_flags.remove("--disable-fwd")
    flags = ["--optimise=Size", "--tensor-allocator=Greedy"]
    same = EthosUCompileSpec(U85, None, "Shared_Sram", flags)
    assert stored(spec) == stored(same) and stored(spec).vela.options["optimise"] == "Size"
    assert spec == same == pickle.loads(pickle.dumps(spec)) == copy.deepcopy(spec) != earlier
    assert stored(earlier).vela.options == {"disable-fwd": True} and len({spec, same}) == 1
    assert EthosUCompileSpec(U85, extra_flags=earlier.compiler_flags) == earlier

    with pytest.raises(ValueError, match="--fast is not supported"):
        spec.compiler_flags.append("--fast")
    spec.compiler_flags.append("--accelerator-config=ethos-u55-32")
    with pytest.raises(ValueError, match="cannot change the NPU"):
        torch_ethosu.EthosUPartitioner(spec)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--separate-io-regions", "--separate-io-regions is not supported: .*Linux"),
        ("--ignore-ops=ADD", "--ignore-ops is not supported: .*keep_on_cpu"),
        ("--output-format tflite", "--output-format: invalid choice"),
        ("--max-block-dependency=4", "--max-block-dependency: invalid choice"),
        ("--arena-cache-size=-1", "must not be negative"),
        ("--memory-mode=Sram_Only", "Give it as memory_mode"),
    ],
)
def test_a_flag_that_cannot_be_followed_is_refused_by_name(flag, message):
    with pytest.raises(ValueError, match=message):
        EthosUCompileSpec(U55, extra_flags=[flag])


def test_each_flag_of_velas_command_is_taken_or_refused_by_name(capsys):
    from ethosu.vela import vela

    with pytest.raises(SystemExit):
        vela.main(["--help"])
    lines = capsys.readouterr().out.splitlines()
    flags = {line.split()[0] for line in lines if line.startswith("  --")}
    refused = set()
    for flag in flags:
        try:
            EthosUCompileSpec(U55).compiler_flags.append(flag)
        except ValueError as error:
            assert f"{flag} is not supported" in str(error)
            refused.add(flag)
    assert len(flags) > 40 and "--ignore-ops" in refused
    assert not [x for x in refused if x.startswith(("--verbose", "--disable", "--max", "--hill"))]


def test_what_has_no_effect_warns_once_at_the_callers_line():
    config = ArmPassPipelineConfig(softmax=SoftmaxDecompositionConfig.STABLE)
    assert ArmPassPipelineConfig.from_dict(config.to_dict()) == config and not config.is_default()
    flags = ["--max-block-dependency=0", "--output-format=raw", "--debug-force-regor"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            spec = EthosUCompileSpec(U55, extra_flags=flags)
            spec.set_pass_pipeline_config(config)
            assert spec.dump_debug_info(spec.DebugMode.JSON).set_delegate_mutable_buffers() is spec
            spec.dump_debug_info(None).preserve_io_quantization = True
    assert [str(each.message).partition(" has no effect: ")[0] for each in caught] == [
        *("--max-block-dependency", "set_pass_pipeline_config", "dump_debug_info"),
        *("set_delegate_mutable_buffers", "preserve_io_quantization"),
    ]
    assert {each.filename for each in caught} == {__file__}
    assert stored(spec).vela.options == {"max-block-dependency": 0}
    with pytest.raises(NotImplementedError, match="external_block_placements"):
        spec.external_block_placements = VelaExternalBlockPlacements(weight_data="flash")


def test_tosa_specifications():
    u55, u85 = (EthosUCompileSpec(name).tosa_spec for name in ("himax-we2", U85))
    assert (str(u55), str(u85)) == ("TOSA-1.0+INT+int16+int4+u55", "TOSA-1.0+INT+int16+int4+cf")
    assert u55.is_U55_subset and u55.support_extension("int16") and not u55.support_float()
    parsed = TosaSpecification.create_from_string("TOSA-1.00.0+FP+bf16")
    assert TosaCompileSpec(parsed) == TosaCompileSpec("TOSA-1.0+FP") != EthosUCompileSpec(U55)
    assert TOSAQuantizer(parsed).tosa_spec.support_extension("bf16")
    assert EthosUCompileSpec("tosa-1.0+int+int16").tosa_spec.extensions == ["int16"]
    for name, problem in {"TOSA-1.0+int16": "profile", "TOSA-1.0+INT+bf16": "bf16"}.items():
        with pytest.raises(ValueError, match=problem):
            TosaCompileSpec(name)
    with pytest.raises(NotImplementedError, match=r"only TOSA 1\.0"):
        TosaCompileSpec("TOSA-1.1+INT")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["TOSA-1.0+INT+int16", "TOSA-1.0+FP"])
def test_a_tosa_script_gives_the_models_result(name):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval(), torch.randn(32, 8)
    spec = TosaCompileSpec(TosaSpecification.create_from_string(name))
    program = torch.export.export(model, (x,))
    if spec.tosa_spec.support_integer():
        program = quantized(model, [x], create_quantizer(spec).set_global(INT16))
    edge = to_edge_transform_and_lower(program, partitioner=[create_partitioner(spec)])
    pte = edge.to_executorch().buffer
    assert b"TOSABackend" in pte
    assert sqnr_db(model(x / 2).detach(), torch_ethosu.runtime.run(pte, [x / 2])[0]) > 35


def wide():
    layers = nn.Conv2d(4, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 4, 3, padding=1)
    return nn.Sequential(*layers).eval(), torch.randn(2, 4, 24, 24)


@pytest.mark.slow
@pytest.mark.parametrize("target", [U55, "ethos-u65-256"])
def test_max_scratch_size_is_kept_or_the_compile_fails(target):
    model, data = wide()

    def scratch(limit):
        spec = EthosUCompileSpec(target, None, None, None, None, None, limit)
        compiled = torch_ethosu.compile(model, data[:1], spec, calibration=data, channels_last=True)
        return torch_ethosu.runtime.summary.summarize(compiled.pte).scratch

    with pytest.raises(RuntimeError, match=r"max_scratch_size is 100$") as caught:
        scratch(100)
    assert 100 < scratch(caught.value.least) <= caught.value.least
    assert target != U55 or caught.value.least < scratch(2**21) / 2
    with pytest.raises(ValueError, match="max_scratch_size is 0"):
        scratch(0)


@pytest.mark.slow
def test_verbose_flags_print_once_and_leave_the_program_as_it_is(capsys):
    model, data = wide()
    options = {"target": "himax-we2", "calibration": data, "min_sqnr": 10}
    plain = torch_ethosu.compile(model, data[:1], **options)
    assert capsys.readouterr().out == ""
    loud = torch_ethosu.compile(model, data[:1], extra_flags=["--verbose-schedule"], **options)
    loud.report(accuracy="layers")
    printed = capsys.readouterr().out
    assert printed.count("Network summary") == 1 and "Schedule" in printed
    assert loud.pte == plain.pte


@pytest.mark.slow
def test_the_flag_of_aot_arm_compiler_for_the_scratch(tmp_path, capsys):
    source = tmp_path / "dense.py"
    source.write_text("import torch\nModelUnderTest = torch.nn.Linear(99, 5)\n"
                      "ModelInputs = (torch.randn(6, 99),)\n")  # fmt: skip
    assert main([f"--model_name={source}", f"--output={tmp_path}", "--max_scratch_size=64"]) == 1
    assert "--max-scratch-size is 64" in capsys.readouterr().err


def qparams(using):
    """Returns the qparams at the input, at each linear layer's input, and at the output."""
    parts = {"first": nn.Linear(4, 4), "second": nn.Linear(4, 4)}
    model = Fn(lambda m, x: m.second(m.first(x)), **parts)
    graph = quantized(model, [torch.randn(8, 4)], using).graph
    (entry,) = graph.find_nodes(op="placeholder")[-1].users
    layers = graph.find_nodes(op="call_function", target=aten.linear.default)
    found = [entry, *(layer.args[0] for layer in layers), graph.output_node().args[0][0]]
    return [node.args[1:] for node in found]


class Finder:
    def __init__(self, op):
        self.op = op

    def find_nodes(self, model):
        return (node for node in model.graph.nodes if node.op == self.op)


class WideSecond(TOSAQuantizationConfig):
    def get_input_act_qspec(self, node=None, input_node=None):
        is_second = node is not None and node.name == "linear_1"
        return INT16.get_input_act_qspec() if is_second else super().get_input_act_qspec()


def assigned(using, **attributes):
    for name, value in attributes.items():
        setattr(using, name, value)
    return using


def legacy():
    using = TOSAQuantizer(EthosUCompileSpec(U55), use_composable_quantizer=False)
    return using.set_module_name("second", INT16).set_module_type(nn.Linear, INT8)


I8, U8, I16 = torch.int8, torch.uint8, torch.int16
MIXED = (INT16.input_activation, UINT8.output_activation, None, None)
SELECTIONS = {
    "node names": (lambda q: q.set_node_name(["linear", "linear_1"], INT16), [I16] * 4),
    "module names": (lambda q: q.set_module_name({"second"}, INT16), [I8, I8, I16, I16]),
    "types": (lambda q: q.set_module_type((nn.Linear, nn.ReLU), INT16), [I16] * 4),
    "operators": (lambda q: q.set_node_target([aten.linear.default], INT16), [I16] * 4),
    "an input's name": (lambda q: q.set_node_name("inputs_0", UINT8), [U8, I8, I8, I8]),
    "input finder": (lambda q: q.set_node_finder(UINT8, Finder("placeholder")), [U8, I8, I8, I8]),
    "output finder": (lambda q: q.set_node_finder(UINT8, Finder("output")), [I8, I8, I8, U8]),
    "io as nodes": (lambda q: q.set_io(TOSAQuantizationConfig(*MIXED)), [U8, I8, I8, I16]),
    "io as the model's": (lambda q: q.set_io(QuantizationConfig(*MIXED)), [I16, I8, I8, U8]),
    "own getters": (lambda q: q.set_global(WideSecond(**vars(INT8))), [I8, I8, I16, I8]),
    "attributes": (
        lambda q: assigned(q, io_config=UINT8, module_name_config={"second": INT16}),
        [U8, I8, I16, U8],
    ),
    "legacy order": (lambda _: legacy(), [I8, I8, I16, I16]),
}
QUICK = ("node names", "input finder")


@pytest.mark.filterwarnings("ignore:set_io gives")
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in SELECTIONS]
)
def test_a_selection_gives_its_types(name):
    select, types = SELECTIONS[name]
    assert [each[-1] for each in qparams(select(quantizer()))] == types


@pytest.mark.slow
def test_fixed_qparams_are_kept_at_the_boundary_and_inside():
    fixed = FixedQParamsQuantizationSpec(I8, 1 / 32, 3, -128, 127, torch.per_tensor_affine)
    using = quantizer().set_io(TOSAQuantizationConfig(None, fixed, None, None))
    using.set_module_name("second", dataclasses.replace(INT8, input_activation=fixed))
    is_fixed = [each[:2] == (1 / 32, 3) for each in qparams(using)]
    assert is_fixed == [True, True, True, False]


def test_nothing_that_is_given_to_the_quantizer_is_lost_without_a_word():
    using = quantizer().set_node_name(["relu", "nowhere"], INT16)
    with pytest.raises(TypeError, match="does not support item assignment"):
        using.module_name_config["first"] = None
    with pytest.raises(TypeError, match="is no module type"):
        using.set_module_type(nn.ReLU(), None)
    with pytest.warns(UserWarning, match="does the reverse"):
        quantizer().set_io(QuantizationConfig(*MIXED))
    module = torch.export.export(nn.ReLU(), (torch.randn(4),)).module()
    (relu,) = module.graph.find_nodes(op="call_function", target=aten.relu.default)
    assert not is_annotated(relu)
    with pytest.warns(UserWarning, match="node 'nowhere' matches nothing"):
        using.annotate(using.transform_for_annotation(module))
    assert is_annotated(relu) and settings_of(using.compile_spec).target.name == U55


def test_a_module_with_guards_is_trained_on_other_batch_sizes():
    model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))
    module = torch.export.export(model, (torch.randn(1, 2, 2),)).module()
    config = torch_ethosu.get_symmetric_quantization_config(is_qat=True)
    prepared, x = prepare_qat_pt2e(module, quantizer(config)), torch.randn(64, 2, 2)
    assert sqnr_db(model(x).detach(), prepared(x).detach()) > 30
