"""What the MODEL argument refers to, found out without importing torch."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

import torch_ethosu

EXAMPLES = Path(torch_ethosu.__file__).with_name("examples")
_SUFFIXES = (".pt2", ".py", ".pt", ".pth")


@dataclass(frozen=True)
class ModelName:
    stem: str
    #: None for one of ExecuTorch's own examples.
    path: Path | None
    factory: str | None = None

    @staticmethod
    def parse(text: str) -> ModelName:
        named = re.fullmatch(r"(.+\.py):([\w.]+)", text, re.IGNORECASE)
        path = Path(named[1] if named else text)
        if re.fullmatch(r"\w+", text) and not path.is_file():
            example = EXAMPLES / f"{text}.py"
            return ModelName(text, example, "load") if example.is_file() else ModelName(text, None)
        path.stat()
        if path.is_dir() or path.suffix.lower() not in _SUFFIXES:
            raise ValueError(
                f"{path} is not a model: give a file that ends in {', '.join(_SUFFIXES)}. "
                "torch.export.save writes a .pt2"
            )
        return ModelName(path.stem, path, named[2] if named else None)
