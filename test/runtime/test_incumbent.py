"""Programs that ExecuTorch's own Arm backend compiled run on this runtime."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace

import torch
from codegen import native
from keyword_spotter import compile_with, keyword_spotter, sqnr_db

from torch_ethosu import runtime
from torch_ethosu.runtime.pte import read_pte


def test_a_dedicated_sram_program_of_the_incumbents_runs(tmp_path: Path) -> None:
    from executorch.backends.arm import ethosu, quantizer

    runtime.register()  # the incumbent needs the quantized kernels that this loads
    api = SimpleNamespace(**vars(quantizer) | vars(ethosu))
    model, x = keyword_spotter(blocks=1)
    pte = compile_with(api, model, x, "ethos-u65-256")
    (output,) = runtime.run(pte, [x])
    assert sqnr_db(model(x), output) > 25

    method = read_pte(pte).method()
    (delegate,) = method.delegates
    assert (str(delegate.payload.npu), delegate.fast_scratch_size) == ("ethos-u65-256", None)

    # Its library gets the fast scratch of the memory mode that its flags name.
    native.check_against_executorch(pte, [[x], [-x]], tmp_path)
    assert "MODEL_FAST_SCRATCH_SIZE 393216u" in (tmp_path / "model.h").read_text()

    # The scales that the reader finds are all that it takes to run the payload alone.
    entry = method.quantization(method.input_ids[0])
    exit = method.quantization(method.output_ids[0])
    assert entry is not None and exit is not None
    quantized = torch.quantize_per_tensor(x, entry.scale, entry.zero_point, torch.qint8).int_repr()
    (raw,) = runtime.run_payload(delegate.data, [quantized.numpy()])
    real = (torch.from_numpy(raw).float().flatten() - exit.zero_point) * exit.scale
    torch.testing.assert_close(real, output.flatten())
