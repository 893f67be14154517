"""Loads torch's files. Those that run code as they are loaded need ``--allow-pickle``."""

from __future__ import annotations

import io
import json
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

_ZIP, _PICKLE = b"PK", b"\x80"


def _refusal(path: Path) -> ValueError:
    return ValueError(
        f"{path} holds pickled Python objects, and loading them runs code. If you trust the file, "
        "add --allow-pickle"
    )


def _members(path: Path) -> list[str]:
    """Returns the names in a zip archive, without the folder that torch puts them all in."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name.partition("/")[2] for name in archive.namelist()]


def _verify_checksums(path: Path) -> None:
    """Raises if a zip archive is damaged. torch's own reader does not compare the checksums."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if min((each.header_offset for each in archive.infolist()), default=0):
            raise ValueError(f"{path} was saved to several times: save one list in one call")
        # torch.serialization.set_crc32_options(False) writes none.
        for member in (each for each in archive.infolist() if each.CRC):
            try:
                with archive.open(member) as file:
                    while file.read(1 << 20):
                        pass
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise ValueError(f"{path} is damaged: {error}") from None


def is_exported_program(path: Path) -> bool:
    return "archive_format" in _members(path)


def load(path: Path, allow_pickle: bool) -> Any:
    """Loads a file that ``torch.save`` wrote."""
    with path.open("rb") as file:
        if not file.read(2).startswith((_ZIP, _PICKLE)):
            raise ValueError(f"{path} was not written by torch.save")
    if "constants.pkl" in _members(path):
        raise ValueError(
            f"{path} is TorchScript, which ExecuTorch does not take: export the Python model with "
            "torch.export.export and torch.export.save"
        )
    _verify_checksums(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=not allow_pickle)
    except pickle.UnpicklingError as error:
        if allow_pickle:
            raise ValueError(f"cannot read {path}: {error}") from None
        raise _refusal(path) from None
    except (ImportError, AttributeError) as error:
        raise ValueError(
            f"{path} needs code that cannot be imported ({error}): put its .py file beside it, or "
            "save the model with torch.export.save"
        ) from None
    except (RuntimeError, EOFError, OSError) as error:
        raise ValueError(
            f"{path} is truncated or corrupt: {str(error).partition('.')[0]}"
        ) from None


def _runs_code(archive: zipfile.ZipFile) -> bool:
    """Returns whether loading a ``.pt2`` archive could run code that it holds."""
    for name in archive.namelist():
        inner = name.partition("/")[2].lower()  # torch finds members in any letter case
        if inner.startswith("data/aotinductor/"):
            return True
        if inner.startswith("data/") and inner.endswith("_config.json"):
            entries = json.loads(archive.read(name))["config"].values()
            if any(e["use_pickle"] or "_obj_" in e["path_name"] for e in entries):
                return True
        elif inner.endswith(".pt") and (content := archive.read(name)):
            try:
                torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
            except Exception:  # after any failure of this, torch.export.load unpickles freely
                return True
    return False


def load_exported(path: Path, allow_pickle: bool) -> ExportedProgram:
    """Loads a file that ``torch.export.save`` wrote."""
    if not is_exported_program(path):
        raise ValueError(f"{path} is truncated, or was not written by torch.export.save")
    _verify_checksums(path)
    try:
        with zipfile.ZipFile(path) as archive:
            refused = not allow_pickle and _runs_code(archive)
        if not refused:
            with path.open("rb") as file:
                return torch.export.load(file)
    except Exception as error:
        raise ValueError(
            f"cannot load {path}, which may be damaged, from another release of torch, or in need "
            f"of a custom operator (--so-library): {str(error).strip().partition(chr(10))[0]}"
        ) from None
    raise _refusal(path)
