"""Loads a .pte file and calls it."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import adapter, codegen
from .errors import SimulatorError
from .firmware import LibraryFirmware, run_one_payload, run_runner_image
from .host_method import load_together, tensor_argument
from .images import has_cross_compiler
from .input_limits import input_limits
from .library import Buffer
from .pte import Pte, TensorSpec, read_pte
from .simulators import Simulator, find_simulator

if TYPE_CHECKING:
    import torch


class _Shared:
    """What the programs for the methods of one file have in common."""

    def __init__(self, pte: Pte) -> None:
        self.pte, self.turn = pte, threading.Lock()
        #: The methods that are loaded into ExecuTorch.
        self.methods: dict[str, adapter.Method] = {}
        #: On a simulator, the library of all the methods that share state.
        self.firmware: LibraryFirmware | None = None


class Program:
    """A loaded method. Call it as you would the model; it returns a list of tensors.

    Mutable buffers and decoded weights last from call to call. A call that fails while running
    resets them. Calls to one program take turns, and different programs run in parallel.

    Attributes:
        inputs: The ``dtype`` (by name), ``shape`` and ``dim_order`` of each input tensor.
        outputs: The same for each output tensor. Outputs that are no tensors are left out.
        cycles: What the NPU's counter showed for the last call on an FVP, summed over delegates.
            None elsewhere.
        library_refusal: On QEMU or an FVP, why only the delegates run there. None if the whole
            program does, and on the emulator.
    """

    def __init__(
        self,
        pte: str | os.PathLike[str] | bytes | _Shared,
        on: str = "emulator",
        *,
        method: str = "forward",
        timeout: float = 600.0,
        simulator_args: Sequence[str] = (),
        runner: str | os.PathLike[str] | None = None,
    ) -> None:
        if on not in ("emulator", "qemu", "fvp"):
            raise ValueError(f"on must be 'emulator', 'qemu' or 'fvp', not {on!r}")
        if runner is not None and (on, method) != ("fvp", "forward"):
            raise ValueError("a runner image needs on='fvp', and runs only the method 'forward'")
        if not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds, not {timeout}")
        if isinstance(simulator_args, str):
            raise TypeError("simulator_args must be a list of strings")
        self.cycles: int | None = None
        self.library_refusal: str | None = None
        self._shared = pte if isinstance(pte, _Shared) else _Shared(read_pte(pte))
        self._pte, self._turn = self._shared.pte, self._shared.turn
        self._plan = self._pte.method(method)
        self.inputs = tuple(x for x in self._plan.inputs if isinstance(x, TensorSpec))
        self.outputs = tuple(x for x in self._plan.outputs if isinstance(x, TensorSpec))
        self._runner = None if runner is None else Path(runner).absolute()
        self._simulator: Simulator | None = None
        self._firmware: LibraryFirmware | None = None
        if on != "emulator":
            self._simulator = find_simulator(on, self._plan, timeout, simulator_args)
        if self._runner is not None:
            if not self._runner.is_file():
                raise FileNotFoundError(f"there is no runner image at {self._runner}")
        else:
            self._firmware = self._build_firmware(self._simulator) if self._simulator else None
            if not self._firmware:
                self._loaded()
        self._limits = input_limits(self._plan)

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        return self.run_all([inputs])[0]

    def run_all(self, calls: Iterable[Sequence[Any]]) -> list[list[torch.Tensor]]:
        """Returns the outputs of consecutive calls, each given as a list of its inputs.

        All inputs are checked before anything runs. QEMU or the FVP starts only once, unless there
        is a ``library_refusal``.
        """
        from . import tensors  # imports torch

        prepared = []
        for inputs in calls:
            if not isinstance(inputs, list | tuple):
                raise TypeError("each call must be a list of tensors, also when there is only one")
            prepared.append(tensors.prepare_inputs(self._plan.inputs, self._limits, inputs))
        with self._turn:
            self.cycles = None
            if self._firmware and prepared:
                return self._run_library(self._firmware, prepared)
            return list(
                map(self._run_executorch if self._runner is None else self._run_image, prepared)
            )

    def reset(self) -> None:
        """Puts the mutable buffers back to their initial values."""
        with self._turn:
            self._shared.methods.clear()
            if self._firmware:
                self._firmware.reset()

    def _loaded(self) -> adapter.Method:
        if self._plan.name not in self._shared.methods:
            self._shared.methods |= load_together(self._pte, self._plan)
        return self._shared.methods[self._plan.name]

    def _build_firmware(self, simulator: Simulator) -> LibraryFirmware | None:
        if self._shared.firmware:
            return self._shared.firmware
        if not has_cross_compiler():  # the cache may still have the firmware for a payload
            self.library_refusal = "no library can be built, as arm-none-eabi-g++ is not on PATH"
            return None
        together = self._pte.shares_state and self._plan.name in self._pte.callable_methods
        try:
            only = None if together else self._plan.name
            library = codegen.generate(self._pte.data, method=only, self_test=False)
        except codegen.UnsupportedProgram as error:
            self.library_refusal = str(error)
            return None
        firmware = LibraryFirmware(simulator, library)
        if together:
            self._shared.firmware = firmware
        return firmware

    def _run_library(
        self, firmware: LibraryFirmware, calls: list[list[torch.Tensor]]
    ) -> list[list[torch.Tensor]]:
        from . import tensors

        inputs = [list(map(tensors.to_bytes, call)) for call in calls]
        results = firmware.run(inputs, [spec.nbytes for spec in self.outputs], self._plan.name)
        self.cycles = firmware.cycles
        return [list(map(tensors.from_bytes, outputs, self.outputs)) for outputs in results]

    def _run_executorch(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        from . import tensors

        # ExecuTorch cannot go on with a method that stopped halfway, so only success keeps them.
        method, loaded, self._shared.methods = self._loaded(), self._shared.methods, {}
        arguments = [tensor_argument(x.data_ptr(), x.shape) for x in inputs]
        redirect = self._run_delegate if self._simulator is not None else None
        self.cycles = None
        outputs = method.execute(arguments, len(self.outputs), redirect)
        self._shared.methods = loaded
        return [
            tensors.from_address(output.data, spec, output.sizes[: output.rank])
            for output, spec in zip(outputs, self.outputs, strict=True)
        ]

    def _run_delegate(self, payload: bytes, buffers: list[Buffer], fast_size: int | None) -> None:
        assert self._simulator is not None
        if (cycles := run_one_payload(self._simulator, payload, buffers, fast_size)) is not None:
            self.cycles = (self.cycles or 0) + cycles

    def _run_image(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        from . import tensors

        assert self._simulator is not None and self._runner is not None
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
        on: ``"emulator"`` runs it in ExecuTorch on this machine. ``"qemu"`` and ``"fvp"`` run its
            generated library on a Cortex-M55 or, if it can have none, only its delegates.
        method: The method to load.
        timeout: The seconds that one call may take on QEMU or the FVP.
        simulator_args: More arguments for QEMU or the FVP.
        runner: Your own semihosting ExecuTorch runner image, to run the whole program on the FVP.
            It starts afresh for each call, so mutable buffers do not last.

    Raises:
        ValueError: The file is not a sound ``.pte``, or an argument is invalid.
        ExecutionError: The runtime refused the program.
        EmulatorUnavailable: The native code cannot be built or loaded.
        SimulatorError: QEMU or the FVP is not installed, or the firmware cannot be built.
    """
    return Program(
        pte, on, method=method, timeout=timeout, simulator_args=simulator_args, runner=runner
    )


def load_methods(
    pte: str | os.PathLike[str] | bytes, on: str = "emulator", **options: Any
) -> dict[str, Program]:
    """Loads every method of a program, by its name. The arguments are those of :func:`load`.

    The methods share the state that the program shares between them, and their calls take turns.
    ``reset`` on any of them resets all.
    """
    shared = _Shared(read_pte(pte))
    return {
        name: Program(shared, on, method=name, **options) for name in shared.pte.callable_methods
    }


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
