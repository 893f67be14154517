"""Reads the calls of several methods, from one file or from a folder."""

from __future__ import annotations

import itertools
import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from pathlib import Path

from torch_ethosu._api.calls import calls_in
from torch_ethosu._api.samples import Samples, Signature
from torch_ethosu.passes.fx.methods import Call
from torch_ethosu.scripts.cli.loaders import data_files, pickles


class CallFiles(Samples):
    """The calls in a ``.pt`` file of (name, inputs), or in files named like ``3_decode.npz``."""

    def __init__(self, path: str, signatures: Mapping[str, Signature], arguments: Namespace):
        self.path, self.signatures, self.arguments = Path(path), signatures, arguments
        if not self.path.is_dir() and self.path.suffix.lower() not in (".pt", ".pth"):
            raise ValueError(
                f"{path}: calls of several methods come in a .pt file with a list of (name, "
                "inputs), or in a folder of files that are named like 0_prefill.npz"
            )

    def _in_file(self) -> Iterator[Call]:
        with data_files.naming(self.path):
            content = pickles.load(self.path, self.arguments.allow_pickle)
            yield from calls_in(content, self.signatures)

    def _in_folder(self) -> Iterator[Call]:
        for file in data_files.files_in(self.path):
            named = re.fullmatch(r"\d+[-_](\w+)", file.stem)
            if not named or (name := named[1]) not in self.signatures:
                raise ValueError(
                    f"{file} must be named by its place and its method, as in "
                    f"0_{next(iter(self.signatures))}{file.suffix}. The methods are "
                    f"{[*self.signatures]}"
                )
            signature = self.signatures[name]
            if signature.inputs:
                samples = iter(data_files.DataFiles([str(file)], signature, self.arguments))
            else:  # the file is not read
                samples = signature.samples([()])
            yield from (Call(name, sample) for sample in samples)

    def __iter__(self) -> Iterator[Call]:
        calls = self._in_folder() if self.path.is_dir() else self._in_file()
        if (first := next(calls, None)) is None:
            raise ValueError(f"{self.path} holds no calls")
        return itertools.islice(itertools.chain([first], calls), self.arguments.max_samples)
