"""Pretrained models on real inputs, and the measures that their users would judge them by."""

from __future__ import annotations

import importlib.util
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_ethosu.scripts.benchmark.models.workload import Inputs, Workload, pixels, register

#: These take long and need more packages, so they run only when they are asked for.
ON_REQUEST = ("silero_vad", "whisper_encoder", "dinov2_small")
_SPEECH = Path("/usr/share/pocketsphinx/test/data")


def same_class(want: Tensor, got: Tensor) -> float:
    return float((want.argmax(-1) == got.argmax(-1)).float().mean())


def same_decision(want: Tensor, got: Tensor) -> float:
    return float(((want > 0.5) == (got > 0.5)).float().mean())


def mean_cosine(want: Tensor, got: Tensor) -> float:
    return float(F.cosine_similarity(want, got, dim=-1).mean())


#: For each model with trained weights, how far its first output agrees with the float model's.
MEASURES = {
    "resnet18": same_class,
    "minilm_l6": mean_cosine,
    "silero_vad": same_decision,
    "whisper_encoder": mean_cosine,
    "dinov2_small": mean_cosine,
}


def _package(name: str) -> Path:
    """Returns a package's folder without importing it, which would need torchaudio."""
    spec = importlib.util.find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"this model needs the package {name}")
    return Path(spec.origin).parent


def recordings() -> tuple[list[Tensor], list[Tensor]]:
    """Returns clips of speech at 16 kHz: some for calibration, and others for evaluation."""
    if not _SPEECH.is_dir():
        raise FileNotFoundError(f"{_SPEECH} is missing: install pocketsphinx-testdata")

    def read(path: Path) -> Tensor:
        if path.suffix == ".raw":
            data = path.read_bytes()
        else:
            with wave.open(str(path)) as file:
                data = file.readframes(file.getnframes())
        return torch.from_numpy(np.frombuffer(data, np.int16) / np.float32(32768))

    book, cards = (sorted((_SPEECH / name).glob("*.wav")) for name in ("librivox", "cards"))
    calibration = [book[0], cards[0], cards[4], _SPEECH / "numbers.raw", book[3]]
    evaluation = [book[1], cards[1], _SPEECH / "goforward.raw", book[4], _SPEECH / "something.raw"]
    return list(map(read, calibration)), list(map(read, evaluation))


class VoiceDetector(nn.Module):
    """Silero VAD's layers, for its published weights: 512 samples in, a probability out."""

    context: Tensor
    h: Tensor
    c: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.stft_conv = nn.Conv1d(1, 258, 256, 128, bias=False)
        self.conv1, self.conv2 = nn.Conv1d(129, 128, 3, 1, 1), nn.Conv1d(128, 64, 3, 2, 1)
        self.conv3, self.conv4 = nn.Conv1d(64, 64, 3, 2, 1), nn.Conv1d(64, 128, 3, 1, 1)
        self.lstm_cell, self.final_conv = nn.LSTMCell(128, 128), nn.Conv1d(128, 1, 1)
        for name, size in (("context", 64), ("h", 128), ("c", 128)):
            self.register_buffer(name, torch.zeros(1, size))

    def forward(self, chunk: Tensor) -> Tensor:
        x = torch.cat([self.context, chunk], 1)
        self.context.copy_(chunk[:, -64:])
        x = self.stft_conv(F.pad(x[:, None], (0, 64), "reflect"))
        x = (x[:, :129] ** 2 + x[:, 129:] ** 2).sqrt()
        for conv in (self.conv1, self.conv2, self.conv3, self.conv4):
            x = conv(x).relu()
        h, c = self.lstm_cell(x.squeeze(-1), (self.h, self.c))
        self.h.copy_(h)
        self.c.copy_(c)
        return self.final_conv(h.relu()[..., None]).sigmoid()[:, 0]


@register
def silero_vad() -> Workload:
    """The voice detector, with the weights in its makers' package, on speech between noise."""
    from safetensors.torch import load_file

    def stream(clips: list[Tensor]) -> list[Inputs]:
        gaps = [torch.randn(12000) * level for level in (0.001, 0.01, 0.003, 0.03, 0.002)]
        audio = torch.cat([part for pair in zip(gaps, clips, strict=True) for part in pair])
        return [(chunk.clone(),) for chunk in audio[: len(audio) // 512 * 512].view(-1, 1, 512)]

    module = VoiceDetector()
    weights = load_file(_package("silero_vad") / "data/silero_vad_16k.safetensors")
    module.load_state_dict(weights | dict(module.named_buffers()))
    calibration, evaluation = map(stream, recordings())
    return Workload(module.eval(), calibration[0], calibration, evaluation)


@register
def whisper_encoder() -> Workload:
    """whisper-tiny's encoder on a window of four seconds."""
    from transformers import WhisperFeatureExtractor, WhisperModel

    encoder: Any = WhisperModel.from_pretrained("openai/whisper-tiny").encoder.float()
    encoder.config.max_source_positions = encoder.max_source_positions = 200
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:200] + 0)
    extract = WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")

    def mel(clip: Tensor) -> Inputs:
        features = extract(clip[:64000].numpy(), sampling_rate=16000, return_tensors="pt")
        return (features.input_features[..., :400].contiguous(),)

    calibration, evaluation = recordings()
    calibration += [clip[48000:] for clip in calibration if len(clip) > 64000]
    calls = list(map(mel, calibration))
    return Workload(encoder.eval(), calls[0], calls, list(map(mel, evaluation)))


class Pooled(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x).pooler_output


@register
def dinov2_small() -> Workload:
    """DINOv2-small's embedding of an image of 112x112."""
    from transformers import AutoModel

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    calls: list[Inputs] = [(((crop - mean) / std).contiguous(),) for crop in pixels(112, 24)]
    module = Pooled(AutoModel.from_pretrained("facebook/dinov2-small"))
    return Workload(module.eval(), calls[0], calls[:24], calls[24:36])
