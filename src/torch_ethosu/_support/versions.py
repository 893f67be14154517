"""The error for a PyTorch, ExecuTorch or torchao that lacks something which we use."""

from __future__ import annotations

import contextlib
import importlib.metadata
from collections.abc import Iterator

_PACKAGES = ("torch", "executorch", "torchao")
#: The ranges that pyproject.toml declares. A test compares them.
SUPPORTED = ("torch>=2.13,<2.16", "executorch>=1.5,<1.7", "torchao>=0.18,<0.19")


class VersionError(ImportError):
    """An installed dependency lacks something. The message names the versions."""

    @staticmethod
    def of(problem: object) -> VersionError:
        """Returns the error for a problem, such as the ``AttributeError`` that showed it."""
        installed = ", ".join(map(_installed, _PACKAGES))
        supported = " ".join(f"'{each}'" for each in SUPPORTED)
        return VersionError(
            f"torch-ethosu cannot work with {installed}: {problem}. "
            f"To get the versions that it supports: pip install {supported}"
        )


@contextlib.contextmanager
def naming_versions() -> Iterator[None]:
    """Turns a missing module or attribute into a ``VersionError``. Also works as a decorator."""
    try:
        yield
    except VersionError:
        raise
    except (ImportError, AttributeError) as error:
        raise VersionError.of(error) from error


def _installed(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"
