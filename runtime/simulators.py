"""Starts QEMU and the Corstone FVPs.

Each runs in a folder of its own and is given only file names that we chose, so no path of the
user's meets their option parsers.
"""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .errors import SimulatorError
from .payload import Npu

_IMAGE = "image.elf"
_LOG_TAIL_BYTES = 2000
_MAX_FVP_COMMAND_LINE = 255  # an FVP silently cuts what is longer


class Simulator:
    board: str  # which of the firmware's images it runs

    def __init__(self, name: str, advice: str, timeout: float, extra_args: Sequence[str]) -> None:
        found = shutil.which(name)
        if found is None:
            raise SimulatorError(f"{name} is not on PATH; {advice}")
        self.name, self._program = name, os.path.abspath(found)
        self._timeout, self._extra_args = timeout, list(extra_args)

    def run(self, image: Path, folder: Path, command_line: str = "") -> str:
        """Runs ``image`` on the files in ``folder``. Returns how it ended, for an error message.

        An FVP's exit status says little, so the caller judges by the files that are left.
        """
        shutil.copyfile(image, folder / _IMAGE)
        command = [self._program, *self._arguments(command_line), *self._extra_args]
        log = folder / "simulator.log"
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise SimulatorError(f"{self.name} did not start: {error}") from None
        try:
            status = process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            raise SimulatorError(
                f"{self.name} did not finish within the timeout of {self._timeout:g} s{_tail(log)}"
            ) from None
        finally:
            # An FVP is often started by a wrapper script, so end the whole group.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"{self.name} ended with status {status}{_tail(log)}"

    def _arguments(self, command_line: str) -> list[str]:
        raise NotImplementedError


class Qemu(Simulator):
    """A Corstone-300 without the NPU: the firmware brings the emulator, whatever the target."""

    board = "qemu"

    def __init__(self, npu: Npu, timeout: float, extra_args: Sequence[str] = ()) -> None:
        super().__init__("qemu-system-arm", "install QEMU 6.0 or later", timeout, extra_args)

    def _arguments(self, command_line: str) -> list[str]:
        return [
            *("-machine", "mps3-an547", "-kernel", _IMAGE),
            *("-semihosting-config", "enable=on,target=native"),
            *("-display", "none", "-monitor", "none", "-serial", "stdio", "-nic", "none"),
        ]


class Fvp(Simulator):
    """The Corstone-300 for the U55 and U65, and the Corstone-320 for the U85."""

    def __init__(self, npu: Npu, timeout: float, extra_args: Sequence[str] = ()) -> None:
        self._npu = npu
        if npu.family == "u85":
            self.board, name = "corstone320", "FVP_Corstone_SSE-320"
        else:
            self.board, name = "corstone300", f"FVP_Corstone_SSE-300_Ethos-{npu.family.upper()}"
        super().__init__(name, f"{npu} needs that FVP from Arm", timeout, extra_args)

    def _arguments(self, command_line: str) -> list[str]:
        if len(command_line) > _MAX_FVP_COMMAND_LINE:
            raise SimulatorError("the program has too many inputs for the FVP's command line")
        is_320 = self.board == "corstone320"
        board, chip = ("mps4_board.", "mps4_board.subsystem.") if is_320 else ("mps3_board.", "")
        settings: dict[str, object] = {
            f"{chip}ethosu.num_macs": self._npu.macs,
            f"{chip}cpu0.semihosting-enable": 1,
            f"{chip}cpu0.semihosting-stack_base": 0,
            f"{chip}cpu0.semihosting-heap_limit": 0,
            f"{chip}cpu0.semihosting-cwd": ".",
            f"{board}visualisation.disable-visualisation": 1,
            f"{board}telnetterminal0.start_telnet": 0,
            f"{board}uart0.out_file": "-",
            f"{board}uart0.unbuffered_output": 1,
            f"{board}uart0.shutdown_on_eot": 1,
        }
        if is_320:
            settings["vis_hdlcd.disable_visualisation"] = 1
        if command_line:
            settings[f"{chip}cpu0.semihosting-cmd_line"] = f"'{command_line}'"
        # Later than our own timeout: it only ends an FVP that has outlived this process.
        arguments = ["-a", _IMAGE, "--timelimit", str(math.ceil(self._timeout) + 10)]
        for key, value in settings.items():
            arguments += ["-C", f"{key}={value}"]
        return arguments


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = file.read(_LOG_TAIL_BYTES).decode(errors="replace").strip().splitlines()[-10:]
    return "".join(["; its output ends:", *(f"\n  {line}" for line in lines)]) if lines else ""
