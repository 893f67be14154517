"""Loads a .pte file and calls it."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import adapter
from .errors import SimulatorError
from .firmware import run_firmware, run_runner_image
from .host_method import load_method, tensor_argument
from .input_limits import input_limits
from .library import Buffer
from .pte import BACKEND_ID, TensorSpec, read_pte
from .simulators import Fvp, Qemu

if TYPE_CHECKING:
    import torch

_SIMULATORS: dict[str, type[Qemu | Fvp]] = {"qemu": Qemu, "fvp": Fvp}


class Program:
    """A loaded method. Call it as you would the model; it returns a list of tensors.

    Mutable buffers and decoded weights last from call to call. A call that fails while running
    resets them. Calls to one program take turns, and different programs run in parallel.

    Attributes:
        inputs: The ``dtype`` (by name), ``shape`` and ``dim_order`` of each input tensor.
        outputs: The same for each output tensor. Outputs that are no tensors are left out.
        cycles: What the NPU's counter showed for the last call on an FVP, summed over delegates.
            None elsewhere.
    """

    def __init__(
        self,
        pte: str | os.PathLike[str] | bytes,
        on: str = "emulator",
        *,
        method: str = "forward",
        timeout: float = 600.0,
        simulator_args: Sequence[str] = (),
        runner: str | os.PathLike[str] | None = None,
    ) -> None:
        if on != "emulator" and on not in _SIMULATORS:
            raise ValueError(f"on must be 'emulator', 'qemu' or 'fvp', not {on!r}")
        if runner is not None and (on, method) != ("fvp", "forward"):
            raise ValueError("a runner image needs on='fvp', and runs only the method 'forward'")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        if isinstance(simulator_args, str):
            raise TypeError("simulator_args must be a list of strings")
        self.cycles: int | None = None
        self._pte = read_pte(pte)
        self._plan = self._pte.method(method)
        self.inputs = tuple(x for x in self._plan.inputs if isinstance(x, TensorSpec))
        self.outputs = tuple(x for x in self._plan.outputs if isinstance(x, TensorSpec))
        self._runner = None if runner is None else Path(runner).absolute()
        self._turn = threading.Lock()
        self._method: adapter.Method | None = None
        self._simulator: Qemu | Fvp | None = None
        if on != "emulator":
            npus = {d.payload.npu for d in self._plan.delegates if d.backend == BACKEND_ID}
            if len(npus) != 1:
                found = ", ".join(sorted(map(str, npus))) or "no Ethos-U delegate"
                raise ValueError(f"on={on!r} needs a program for one NPU, but this has {found}")
            self._simulator = _SIMULATORS[on](npus.pop(), timeout, simulator_args)
        if self._runner is None:
            self._method = load_method(self._pte, self._plan)
        elif not self._runner.is_file():
            raise FileNotFoundError(f"there is no runner image at {self._runner}")
        self._limits = input_limits(self._plan)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        from . import tensors  # imports torch

        arguments = tensors.prepare_inputs(self._plan.inputs, self._limits, inputs)
        with self._turn:
            self.cycles = None
            return self._execute(arguments) if self._runner is None else self._on_runner(arguments)

    def reset(self) -> None:
        """Puts the mutable buffers back to their initial values."""
        with self._turn:
            self._method = None

    def _execute(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        from . import tensors

        # ExecuTorch cannot go on with a method that stopped halfway, so only success keeps it.
        method, self._method = self._method or load_method(self._pte, self._plan), None
        arguments = [tensor_argument(x.data_ptr(), x.shape) for x in inputs]
        redirect = self._on_firmware if self._simulator is not None else None
        outputs = method.execute(arguments, len(self.outputs), redirect)
        self._method = method
        return [
            tensors.from_address(output.data, spec, output.sizes[: output.rank])
            for output, spec in zip(outputs, self.outputs, strict=True)
        ]

    def _on_firmware(self, payload: bytes, buffers: list[Buffer], fast_size: int | None) -> None:
        assert self._simulator is not None
        if (cycles := run_firmware(self._simulator, payload, buffers, fast_size)) is not None:
            self.cycles = (self.cycles or 0) + cycles

    def _on_runner(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        from . import tensors

        assert isinstance(self._simulator, Fvp) and self._runner is not None
        if not all(isinstance(x, TensorSpec) for x in (*self._plan.inputs, *self._plan.outputs)):
            raise ValueError("a runner image takes and returns only tensors")
        files = [tensors.to_bytes(x) for x in inputs]
        count = len(self.outputs)
        results = run_runner_image(self._simulator, self._runner, self._pte.data, files, count)
        try:
            return list(map(tensors.from_bytes, results, self.outputs))
        except ValueError as error:
            raise SimulatorError(f"an output of the runner image {error}") from None


def load(
    pte: str | os.PathLike[str] | bytes,
    on: str = "emulator",
    *,
    method: str = "forward",
    timeout: float = 600.0,
    simulator_args: Sequence[str] = (),
    runner: str | os.PathLike[str] | None = None,
) -> Program:
    """Loads a program, to call it many times.

    Args:
        pte: The path or the bytes of a ``.pte`` file.
        on: Where its Ethos-U delegates run: ``"emulator"``, ``"qemu"`` or ``"fvp"``. Everything
            else, quantize and dequantize included, runs in ExecuTorch on this machine.
        method: The method to load.
        timeout: The seconds that one start of QEMU or the FVP may take.
        simulator_args: More arguments for QEMU or the FVP.
        runner: Your own semihosting ExecuTorch runner image, to run the whole program on the FVP.
            It starts afresh for each call, so mutable buffers do not last.

    Raises:
        ValueError: The file is not a sound ``.pte``, or an argument is invalid.
        ExecutionError: The runtime refused the program.
        EmulatorUnavailable: The native code cannot be built or loaded.
        SimulatorError: QEMU or the FVP is not installed.
    """
    return Program(
        pte, on, method=method, timeout=timeout, simulator_args=simulator_args, runner=runner
    )


def run(
    pte: str | os.PathLike[str] | bytes,
    inputs: Sequence[Any],
    on: str = "emulator",
    **options: Any,
) -> list[torch.Tensor]:
    """Runs a program once on a list of tensors. The other arguments are those of :func:`load`."""
    if not isinstance(inputs, list | tuple):
        raise TypeError("inputs must be a list of tensors, also when there is only one")
    return load(pte, on, **options)(*inputs)
