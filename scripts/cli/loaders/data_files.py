"""Reads the files and folders that the command line takes as data."""

from __future__ import annotations

import contextlib
import itertools
import math
import warnings
import zipfile
import zlib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torch_ethosu._api.samples import Sample, Samples, Signature
from torch_ethosu._support.compat import tree_map_only
from torch_ethosu.scripts.cli.loaders import csv_files, folders, images, pickles

_TABLES, _SAVED = (".csv", ".tsv", ".txt"), (".pt", ".pth")
_IN_FOLDERS = (".npy", ".npz", ".csv", ".tsv", *_SAVED, *images.SUFFIXES)  # a .txt is a note
_LABELS = ("labels", "label", "targets", "target", "class", "y")
_SURELY_LABELS = ("labels", "label", "class")
_ROW_NUMBERS = ("", "index", "id", "#", "unnamed: 0")
_TIMES = ("time", "timestamp")


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Puts the file's name in front of the message of an error in the block."""
    try:
        yield
    except (ValueError, TypeError) as error:
        named = str(error).startswith(str(path))
        raise ValueError(str(error) if named else f"{path}: {error}") from None


def files_in(path: Path) -> list[Path]:
    """Returns the data files in a folder, or else the file itself."""
    return folders.data_files_in(path, _IN_FOLDERS) if path.is_dir() else [path]


def _holds_objects(path: Path) -> bool:
    """Returns whether the header of a NumPy file, or of one in an archive, declares objects."""
    damaged = contextlib.suppress(zipfile.BadZipFile, zlib.error, EOFError)
    with damaged, zipfile.ZipFile(path) as archive:
        return any(b"'|O'" in archive.open(name).readline() for name in archive.namelist())
    with path.open("rb") as file:
        return b"'|O'" in file.readline()


def _arrays(path: Path) -> Any:
    """Reads a NumPy file as an array or a dict of arrays. Pickled objects are refused."""
    with path.open("rb") as file:
        if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("it was not written by numpy.save or numpy.savez")
    try:
        content = np.load(path, mmap_mode="r")
        if not isinstance(content, np.ndarray):
            with content:
                return dict(content)
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if _holds_objects(path):
            raise ValueError("it holds Python objects: save arrays of numbers") from None
        raise ValueError(f"it is truncated or corrupt ({error})") from None
    if path.stat().st_size > content.offset + content.nbytes:  # type: ignore[attr-defined]
        raise ValueError("more follows its first array: stack the arrays, and save them once")
    return content


def _content(path: Path, arguments: Namespace) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        return _arrays(path)
    if suffix in _SAVED:
        return pickles.load(path, arguments.allow_pickle)
    if suffix in _TABLES:
        return csv_files.read(path, arguments.decimal, arguments.csv_header)
    raise ValueError("data must be in .npy, .npz, .pt, .csv or image files")


def _by_position(arrays: Mapping[Any, Any]) -> list[Any] | None:
    """Returns a dict's arrays in order if their keys are only numbered, and otherwise None."""
    for prefix in ("arr_", "input", "input_"):
        if set(arrays) == set(keys := [f"{prefix}{index}" for index in range(len(arrays))]):
            return [arrays[key] for key in keys]
    return None


def read_example(path: Path, arguments: Namespace) -> Any:
    """Reads the file of ``--example-input``."""

    def tensor(array: np.ndarray) -> torch.Tensor:
        return torch.tensor(array.astype("f4") if array.dtype.kind == "f" else np.array(array))

    with naming(path):
        if path.suffix.lower() in _TABLES + images.SUFFIXES:
            raise ValueError("example inputs give shapes, so they must be .npy, .npz or .pt")
        content = tree_map_only(np.ndarray, tensor, _content(path, arguments))
    return (_by_position(content) if isinstance(content, Mapping) else None) or content


def class_numbers(parts: Sequence[Any], source: str) -> list[int]:
    """Returns labels as one list of class numbers, and raises if they are anything else."""
    arrays = [np.asarray(part) for part in parts]
    if any(x.dtype.kind not in "biuf" or x.size != max(x.shape, default=1) for x in arrays):
        raise ValueError(f"{source}: labels must be one class number for each sample")
    labels = np.concatenate([x.ravel() for x in arrays]).astype(float)
    if not (np.isfinite(labels) & (labels == labels.round()) & (labels >= 0)).all():
        raise ValueError(f"{source}: labels must be whole numbers from 0 up")
    return labels.astype(int).tolist()


def read_labels(name: str, arguments: Namespace) -> list[int]:
    with naming(name):
        content = _content(Path(name), arguments)
    if isinstance(content, csv_files.Table):
        columns = dict(zip(content.names, content.values.T, strict=True))
        content = columns if set(_LABELS) & set(columns) else content.values
    if isinstance(content, Mapping):
        found = [content[key] for key in _LABELS if key in content] or list(content.values())
        content = found[0] if len(found) == 1 else "several"
    return class_numbers([content], name)


def _label_columns(names: list[str]) -> list[int]:
    """Returns the column of labels, if there is one. Beside ``x`` or ``z``, ``y`` is an axis."""
    labels = set(_LABELS) - {"y"} if {"x", "z"} & set(names) else set(_LABELS)
    return [index for index, name in enumerate(names) if name in labels][-1:]


def _row_number_columns(table: csv_files.Table) -> list[int]:
    """Returns the first column if it counts the rows, and has a name that says so or none."""
    first = table.values[:, 0]
    counts = first[0].is_integer() and np.array_equal(first - first[0], np.arange(len(first)))
    return [0] if counts and table.names[0] in _ROW_NUMBERS and any(table.names) else []


class DataFiles(Samples):
    """The calls in one file or folder, or in one for each of the model's inputs."""

    def __init__(
        self,
        paths: Sequence[str],
        signature: Signature,
        arguments: Namespace,
        names_unknown: bool = False,
    ) -> None:
        """``names_unknown``: the inputs' names are not the model's, so keys cannot be matched."""
        self.names_unknown = names_unknown
        if len(paths) not in (1, len(signature.inputs)):
            raise ValueError(f"there are {len(paths)} files for {len(signature.inputs)} input(s)")
        self.paths, self.signature, self.arguments = paths, signature, arguments
        self.files = [files_in(Path(path)) for path in paths]
        if len(set(map(len, self.files))) > 1:
            raise ValueError(f"{' and '.join(paths)} hold unequal numbers of files")
        folders.warn_of_mismatched_names(self.files)
        #: The first order in which each set of column names was seen.
        self._orders: dict[tuple[object, ...], list[str]] = {}
        #: Those that came with the samples read so far.
        self.labels: list[Any] = []
        self._reading = ""

    def __length_hint__(self) -> int:
        """Estimates the number of samples from an array's shape or the number of files."""
        first, count = self.files[0][0], len(self.files[0])
        if count == 1 and first.suffix.lower() == ".npy":
            with contextlib.suppress(ValueError):
                count = self.signature.count(_arrays(first)) or 0
        return min(count, self.arguments.max_samples or count) if count > 1 else 0

    def _in_known_order(self, table: csv_files.Table, inputs: Sequence[str]) -> csv_files.Table:
        """Returns a table with its columns ordered as the inputs, or as in an earlier file."""
        names = table.names
        places = {name: index for index, name in enumerate(names)}
        if len(places) < len(names):
            return table
        if len(inputs) > 1 and set(inputs) <= set(names):
            order = [name for name in names if name not in inputs] + list(inputs)
        else:
            order = self._orders.setdefault((*inputs, frozenset(names)), names)
        return csv_files.Table(order, table.values[:, [places[name] for name in order]])

    def _from_table(self, table: csv_files.Table, signature: Signature) -> list[np.ndarray]:
        """Returns a table's array for each input.

        A row is either a flattened sample or one row of the input's last axis.
        """
        inputs = signature.inputs
        table = self._in_known_order(table, [each.name.lower() for each in inputs])
        values, names = table.values, table.names
        shapes = [each.shape[1:] if signature.batch else each.shape for each in inputs]
        if len(inputs) == 1 and values.shape[1] == math.prod(inputs[0].shape):
            shapes = [inputs[0].shape]
        sizes = [math.prod(shape) for shape in shapes]
        labels, row_numbers = _label_columns(names), _row_number_columns(table)
        if values.shape[1] == sum(sizes):
            times = [index for index, name in enumerate(names) if name in _TIMES]
            self._check_features(names, labels + row_numbers + times)
        else:
            self.labels += [values[:, index] for index in labels]
            values = np.delete(values, labels + row_numbers, axis=1)
        if values.shape[1] == sum(sizes):
            columns = np.split(values, np.cumsum(sizes)[:-1], axis=1)
            return [x.reshape(-1, *shape) for x, shape in zip(columns, shapes, strict=True)]
        if len(inputs) == 1 and values.shape[1:] == shapes[0][-1:] and values.size % sizes[0] == 0:
            return [values.reshape(-1, *shapes[0])]
        raise ValueError(
            f"its {len(values)} rows have {values.shape[1]} numbers each, and a sample has "
            f"{sum(sizes)}. Put one flattened sample in each row, and call a column of labels "
            "'label'"
        )

    def _check_features(self, names: list[str], doubtful: list[int]) -> None:
        """Objects to columns that complete a sample, but look like labels, row numbers or times."""
        for index in doubtful:
            name = names[index]
            kind = "times" if name in _TIMES else "labels or row numbers"
            text = (
                f"a sample needs all {len(names)} columns, but column {index + 1} ({name!r}) seems "
                f"to hold {kind}. If it is a feature, give it another name"
            )
            if name in (*_SURELY_LABELS, "", "unnamed: 0"):
                raise ValueError(text)
            warnings.warn(f"{self._reading}: {text}", stacklevel=1)

    def _from_mapping(self, content: Mapping[Any, Any], signature: Signature) -> Any:
        """Sets a dict's labels aside, and returns the rest as a dict or, if numbered, a list."""
        names = {each.name.lower() for each in signature.inputs}
        others = [key for key in content if str(key).lower() not in names]
        label = next((key for key in _LABELS if key in others), None)
        if label is not None and len(content) > len(names):
            self.labels.append(content[label])
            content = {key: value for key, value in content.items() if key != label}
            others.remove(label)
        if (numbered := _by_position(content)) is not None:
            return numbered
        if self.names_unknown and len(others) == len(content) == len(names) > 1:
            warnings.warn(
                f"{self._reading}: the program does not record these names for its inputs, so the "
                f"arrays are taken in the file's order: {', '.join(map(str, content))}",
                stacklevel=1,
            )
            return list(content.values())
        if others and len(content) - len(others) == len(names):
            warnings.warn(
                f"{self._reading}: the model has no input called {', '.join(map(repr, others))}, "
                "which is left out",
                stacklevel=1,
            )
        return content

    def _checked(self, item: Any, signature: Signature) -> Any:
        """Warns if an item has arrays beyond the model's inputs, other than one of labels."""
        if isinstance(item, list | tuple) and all(hasattr(x, "shape") for x in item):
            surplus = item[len(signature.inputs) :]
            if len(surplus) > 1 or any(sum(size > 1 for size in x.shape) > 1 for x in surplus):
                warnings.warn(
                    f"{self._reading}: a sample has {len(item)} arrays, and only the first "
                    f"{len(signature.inputs)} are the model's inputs",
                    stacklevel=1,
                )
        return item

    def _items(self, path: Path, signature: Signature) -> list[Any]:
        """Reads one file as samples or batches, and sets its labels aside."""
        options, inputs = self.arguments, signature.inputs
        self._reading = str(path)
        if path.suffix.lower() in images.SUFFIXES:
            if len(inputs) != 1:
                raise ValueError(f"an image is one input, and the model has {len(inputs)}")
            normalisation = options.image_mean, options.image_std
            return images.read(path, inputs[0], options.image_size, *normalisation)
        content = _content(path, options)
        if isinstance(content, csv_files.Table):
            return [self._from_table(content, signature)]
        if isinstance(content, Mapping):
            content = self._from_mapping(content, signature)
        if isinstance(content, list | tuple) and len(content) == 2 and len(inputs) == 1:
            second = content[1]  # as in torch.save((x, y), ...)
            if hasattr(second, "shape") and second.shape[1:] == () and inputs[0].misses(second):
                self.labels.append(second)
                return [content[0]]
        return [self._checked(item, signature) for item in signature.items(content)]

    def _all_items(self) -> Iterator[Any]:
        for files in zip(*self.files, strict=True):
            if len(files) == 1:
                yield from self._items(files[0], self.signature)
                continue
            singles = (Signature([each]) for each in self.signature.inputs)
            pairs = zip(files, singles, strict=True)
            columns = [[one.tensors(x)[0] for x in self._items(file, one)] for file, one in pairs]
            self._reading = " and ".join(map(str, files))
            yield from zip(*columns, strict=True)

    def __iter__(self) -> Iterator[Sample]:
        self.labels, limit = [], self.arguments.max_samples
        calls = limit and -(-limit // (self.signature.batch or 1))
        samples = itertools.islice(self.signature.samples(self._all_items()), calls)
        empty = True
        try:
            for sample in samples:
                empty = False
                yield sample
        except (ValueError, TypeError):
            with naming(self._reading):
                raise
        if empty:
            raise ValueError(f"{self.paths[0]} holds no samples")
