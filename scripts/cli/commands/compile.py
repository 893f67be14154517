"""``torch-ethosu compile``."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch_ethosu._report import words
from torch_ethosu._report.data import FORMS, Report
from torch_ethosu._support import progress as _progress
from torch_ethosu._support.files import write_together
from torch_ethosu.backends.vela.chips import load_system
from torch_ethosu.passes.ir.target import Target
from torch_ethosu.runtime import codegen
from torch_ethosu.runtime.summary import summarize_methods
from torch_ethosu.scripts.cli import c_header, destinations
from torch_ethosu.scripts.cli.commands.library import describe_library
from torch_ethosu.scripts.cli.entry import tell
from torch_ethosu.scripts.cli.loaders.model_names import ModelName


def _program_path(output: str, model: ModelName, target: Target, is_bundle: bool) -> Path:
    """Returns the file to write for ``--output``, which may name a folder."""
    path = Path(output)
    if path.is_dir() or output.endswith("/") or not (path.suffix or path.exists()):
        stem = f"{model.stem}_arm_delegate_{target.name}"  # as aot_arm_compiler does
        return path / f"{stem}.{'bpte' if is_bundle else 'pte'}"
    if is_bundle:
        destinations.require_suffix(output, [".bpte"], "with --bundleio, --output")
    return path


def _operator_or_name(name: str) -> Any:
    """Returns the operator that ``--keep-on-cpu`` names, or else the name itself."""
    import torch

    if name.startswith(("aten.", "aten::", "torch.ops.")):
        parts = name.removeprefix("torch.ops.").replace("::", ".").split(".")
        try:
            return functools.reduce(getattr, parts, torch.ops)
        except AttributeError:
            raise ValueError(f"--keep-on-cpu: there is no operator {name}") from None
    return name


def _compile(arguments: Namespace, name: ModelName) -> tuple[Any, Report]:
    """Loads and compiles the model, and returns it with its report."""
    with _progress.stage("Loading PyTorch"):
        import torch

        from torch_ethosu import EthosUCompileSpec
        from torch_ethosu._api import compile
        from torch_ethosu._api.method_sources import MethodSources
        from torch_ethosu._api.samples import Listed
        from torch_ethosu.scripts.cli.loaders import call_files, data_files, model_files
        from torch_ethosu.scripts.cli.loaders.metric_files import load_metric

    spec = EthosUCompileSpec(
        *(arguments.target, arguments.system_config, arguments.memory_mode),
        *(arguments.vela_flag, arguments.config),
        max_scratch_size=arguments.max_scratch_size,
        optimize=arguments.optimize,
        sram_limit=arguments.sram_limit,
        flash_limit=arguments.flash_limit,
        weight_bits=arguments.weight_bits,
        fast_matmul=arguments.fast_matmul,
        self_check=not arguments.no_self_check,
    ).dump_intermediate_artifacts_to(arguments.intermediates)
    metric = load_metric(arguments.metric)
    loaded = model_files.load(name, arguments)
    source, calibration = loaded.source, loaded.calibration
    if arguments.calibration and isinstance(source, MethodSources):
        calibration = call_files.CallFiles(arguments.calibration, source.signatures, arguments)
    elif arguments.calibration and not isinstance(source, MethodSources):
        calibration = data_files.DataFiles([arguments.calibration], source.signature, arguments)
    elif calibration is not None and arguments.max_samples:
        calibration = Listed(itertools.islice(source.samples(calibration), arguments.max_samples))
    compiled = compile.compile(
        source,  # type: ignore[arg-type]  # not public: it spares a second export
        None,
        spec,
        calibration=calibration,
        # For aot_arm_compiler, a TOSA target with int16 asks for the 16x8 mode.
        activation_bits=arguments.activation_bits or (16 if "int16" in arguments.target else 8),
        plain_calibration=arguments.plain_calibration,
        min_sqnr=arguments.min_sqnr,
        metric=metric,
        min_metric=arguments.min_metric,
        keep_on_cpu=[_operator_or_name(each) for each in arguments.keep_on_cpu],
        input_dtype=getattr(torch, arguments.input_dtype),
        output_dtype=getattr(torch, arguments.output_dtype),
        channels_last=arguments.channels_last,
        cortex_m_kernels=arguments.cortex_m_kernels,
        generate_etrecord=arguments.etrecord,
    )
    has_page = any(path.lower().endswith(".html") for path in arguments.report)
    return compiled, compiled.report(
        accuracy=arguments.accuracy or ("layers" if has_page else "outputs")
    )


def main(arguments: Namespace) -> None:
    # All that can be checked before the seconds that importing torch takes.
    system = arguments.system_config, arguments.memory_mode, arguments.vela_flag, arguments.config
    target, name = load_system(arguments.target, *system).target, ModelName.parse(arguments.model)
    if arguments.calibration:
        Path(arguments.calibration).stat()
    if arguments.min_metric is not None and not arguments.metric:
        raise ValueError("--min-metric is a floor for --metric: give that too")
    for path in arguments.report:
        destinations.require_suffix(path, list(FORMS), "--report")
    program = _program_path(arguments.output, name, target, arguments.bundleio)
    record = program.with_name(f"{program.stem}_etrecord.bin") if arguments.etrecord else None
    library_files = []
    if arguments.library:
        library_files = codegen.check_folder(arguments.library, arguments.library_name)
    destinations.check(
        [program, record, arguments.header, *arguments.report, *library_files],
        [
            name.path,
            arguments.calibration,
            arguments.example_input,
            arguments.config,
        ],
    )
    if arguments.enable_debug_mode:
        tell("note", "--enable_debug_mode is not needed: --report and -i give each source line")

    # torch.export prints whole graphs before it raises an error.
    hidden = (
        contextlib.nullcontext() if arguments.debug else contextlib.redirect_stderr(io.StringIO())
    )
    with _progress.showing(not arguments.quiet), hidden:
        compiled, report = _compile(arguments, name)

    from torch_ethosu._api.model import bundle_of, etrecord_of

    is_bundle = program.suffix.lower() == ".bpte"
    files: dict[Path, bytes | str] = {program: bundle_of(compiled) if is_bundle else compiled.pte}
    if record:
        files[record] = etrecord_of(compiled)
    if arguments.header:
        header = Path(arguments.header)
        files[header] = c_header.render(header.stem, compiled.pte, summarize_methods(compiled.pte))
    for path in map(Path, arguments.report):
        files[path] = FORMS[path.suffix.lower()](report)
    written, summaries = list(map(str, files)), [str(report)]
    if arguments.library:
        library = codegen.generate(compiled.pte, arguments.library_name)
        files |= library.in_folder(arguments.library)
        written.append(arguments.library)
        summaries.append(describe_library(library))
    write_together(files)
    if not arguments.quiet:
        print(*summaries, words.printable(f"Wrote {', '.join(written)}"), sep="\n\n")
        return
    for each in report.fallbacks:
        tell("warning", f"{each.operator} at {each.source} runs on the CPU: {each.reason}")
    for warning in report.warnings:
        tell("warning", warning)
