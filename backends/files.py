"""Writing files so that a failure or an interrupt leaves the old one whole."""

from __future__ import annotations

import os
import secrets
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    destination = Path(path)
    draft = destination.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        draft.write_bytes(data.encode() if isinstance(data, str) else data)
        draft.replace(destination)
    except OSError as error:
        raise type(error)(f"cannot write {destination}: {error.strerror}") from None
    finally:
        if draft.parent.is_dir():
            draft.unlink(missing_ok=True)
