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
from .pte import BACKEND_ID, Method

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

    def run(self, image: bytes, folder: Path, command_line: str = "", calls: int = 1) -> str:
        """Runs an ELF image on the files in ``folder``. Returns how it ended, for an error message.

        The timeout applies to each of the program's ``calls``.
        An FVP's exit status says little, so the caller judges by the files that are left.
        """
        (folder / _IMAGE).write_bytes(image)
        timeout = self._timeout * calls
        command = [self._program, *self._arguments(command_line, timeout), *self._extra_args]
        log = folder / "simulator.log"
        with log.open("wb") as output:
            try:
                process = subprocess.Popen(
                    command,
                    cwd=folder,
                    env=self._environment(),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,
                )
            except OSError as error:
                raise SimulatorError(f"{self.name} did not start: {error}") from None
        try:
            status = process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise SimulatorError(
                f"{self.name} did not finish within the timeout of {timeout:g} s{_tail(log)}"
            ) from None
        finally:
            # An FVP is often started by a wrapper script, so end the whole group.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return f"{self.name} ended with status {status}{_tail(log)}"

    def _arguments(self, command_line: str, timeout: float) -> list[str]:
        raise NotImplementedError

    def _environment(self) -> dict[str, str]:
        return dict(os.environ)


class Qemu(Simulator):
    """A Corstone-300 without the NPU: the firmware brings the emulator, whatever the target."""

    board = "qemu"

    def __init__(self, timeout: float, extra_args: Sequence[str] = ()) -> None:
        super().__init__("qemu-system-arm", "install QEMU 6.2 or later", timeout, extra_args)

    def _arguments(self, command_line: str, timeout: float) -> list[str]:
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

    def _arguments(self, command_line: str, timeout: float) -> list[str]:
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
        arguments = ["-a", _IMAGE, "--timelimit", str(math.ceil(timeout) + 10)]
        for key, value in settings.items():
            arguments += ["-C", f"{key}={value}"]
        return arguments

    def _environment(self) -> dict[str, str]:
        """The Corstone-320 loads the Python that is installed with it, from ``python/lib``."""
        environment = super()._environment()
        # Its program is in models/Linux64_*/ of the installation.
        folders = (top / "python/lib" for top in Path(self._program).resolve().parents[:3])
        if self.board == "corstone320" and (found := next(filter(Path.is_dir, folders), None)):
            paths = [str(found), environment.get("LD_LIBRARY_PATH")]
            environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        return environment


def find_simulator(
    on: str, method: Method, timeout: float, extra_args: Sequence[str] = ()
) -> Simulator:
    """Returns ``"qemu"`` or the ``"fvp"`` for the NPU that a method was compiled for."""
    npus = {each.payload.npu for each in method.delegates if each.backend == BACKEND_ID}
    if len(npus) != 1:
        found = ", ".join(sorted(map(str, npus))) or "no Ethos-U delegate"
        raise ValueError(f"on={on!r} needs a program for one NPU, but this has {found}")
    return Fvp(npus.pop(), timeout, extra_args) if on == "fvp" else Qemu(timeout, extra_args)


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        lines = file.read(_LOG_TAIL_BYTES).decode(errors="replace").strip().splitlines()[-10:]
    return "".join(["; its output ends:", *(f"\n  {line}" for line in lines)]) if lines else ""
