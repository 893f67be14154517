"""Writing files so that a failure or an interrupt leaves the old ones whole."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path


def write_together(files: Mapping[Path, bytes | str]) -> None:
    """Writes several files. None is replaced until all are written, so they stay in step."""
    drafts: dict[Path, Path] = {}
    try:
        for path, content in files.items():
            data = content.encode(errors="replace") if isinstance(content, str) else content
            if path.is_char_device() or path.is_fifo():  # such as /dev/null: not to be replaced
                path.write_bytes(data)
                continue
            destination = Path(os.path.realpath(path))  # a link stays one
            destination.parent.mkdir(parents=True, exist_ok=True)
            drafts[path] = destination.with_name(f".{secrets.token_hex(8)}.tmp")
            drafts[path].write_bytes(data)
            if destination.is_file():
                shutil.copymode(destination, drafts[path])
        for path, draft in drafts.items():
            draft.replace(os.path.realpath(path))
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                draft.unlink()


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Writes one file. A failure or an interrupt leaves an earlier file as it was."""
    write_together({Path(path): data})
