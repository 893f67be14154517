"""Compiles Whisper for an Ethos-U85, and transcribes a clip on the emulator.

python examples/transcribe.py clip.wav --calibration one.wav two.wav three.wav

It needs ``transformers``. The files are 16-bit WAV, with one channel at 16 kHz.
"""

import argparse
import wave

import numpy as np

import torch_ethosu


def read(path: str) -> np.ndarray:
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16000):
            raise SystemExit(f"{path} must have one channel of 16-bit samples at 16 kHz")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("clips", nargs="+")
    parser.add_argument("--calibration", nargs="+", required=True)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--seconds", type=int, help="the longest clip; 30 by default")
    arguments = parser.parse_args()

    clips = {path: read(path) for path in arguments.clips}
    whisper = torch_ethosu.compile_whisper(
        arguments.model,
        context_length=64,
        calibration=map(read, arguments.calibration),
        seconds=arguments.seconds,
        progress=True,
    )
    for path, clip in clips.items():
        print(f"{path}: {whisper.transcribe(clip)}")
    for name, report in whisper.compiled.report(accuracy="none").methods.items():
        print(f"{name}: {report.cycles:,} cycles, by Vela's estimate")


if __name__ == "__main__":
    main()
