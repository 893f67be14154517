"""A parsed name such as ``TOSA-1.0+INT+int16``."""

from __future__ import annotations

import re
from collections.abc import Sequence

from packaging.version import Version

#: The extensions of each profile in TOSA 1.0, and those that TOSA 1.1 adds.
_EXTENSIONS = {"INT": "int16 int4 var cf", "FP": "bf16 fp8e4m3 fp8e5m2 fft var cf"}
_NEWER_EXTENSIONS = {"INT": "shape int64", "FP": "shape int64 random mxfp blockscale_ue5m3"}


class TosaSpecification:
    """A version of TOSA, with its profiles and extensions.

    As in the Arm backend, two are equal if their versions and profiles are. It also reads TOSA 1.1,
    which ``TosaCompileSpec`` refuses.
    """

    def __init__(self, version: Version | str, extras: Sequence[str]) -> None:
        self.version = Version(str(version))
        if (self.version.major, self.version.minor) not in ((1, 0), (1, 1)):
            raise ValueError(f"TOSA has no version {version}; its versions are 1.0 and 1.1")
        self.profiles = [word for word in extras if word in _EXTENSIONS]
        if not self.profiles:
            raise ValueError(f"'{'+'.join(extras)}' names no TOSA profile: add +INT or +FP")
        self.level_8k, self.is_U55_subset = "8k" in extras, "u55" in extras
        self.extensions = [word for word in extras if word not in (*self.profiles, "8k", "u55")]
        tables = [_EXTENSIONS, _NEWER_EXTENSIONS] if self.version.minor else [_EXTENSIONS]
        known = [word for table in tables for each in self.profiles for word in table[each].split()]
        if unknown := [word for word in self.extensions if word not in known]:
            raise ValueError(
                f"TOSA-{version}+{'+'.join(self.profiles)} has no extension {unknown[0]!r}; its "
                f"extensions are {', '.join(dict.fromkeys(known))}"
            )

    @staticmethod
    def create_from_string(repr: str) -> TosaSpecification:
        """Parses a name such as ``TOSA-1.0+INT+int16``."""
        found = re.fullmatch(r"TOSA-(\d+(?:\.\d+)*)\+(.+)", repr)
        if not found:
            raise ValueError(f"{repr!r} is not a TOSA specification such as 'TOSA-1.0+INT+int16'")
        return TosaSpecification(found[1], found[2].split("+"))

    @classmethod
    def all_versions_and_profiles(cls) -> list[TosaSpecification]:
        """Returns one specification for each profile that can be compiled for."""
        return cls.all_profiles_for_version("1.0")

    @classmethod
    def all_versions_for_profile(cls, profile: str) -> list[TosaSpecification]:
        """Returns this profile in each version that can be compiled for, which is only 1.0."""
        return [cls("1.0", [profile.upper()])]

    @classmethod
    def all_profiles_for_version(cls, version: Version | str) -> list[TosaSpecification]:
        """Returns one specification for each profile of this version."""
        return [cls(str(version).removeprefix("TOSA-"), [profile]) for profile in _EXTENSIONS]

    def support_integer(self) -> bool:
        """Returns whether it has the integer profile."""
        return "INT" in self.profiles

    def support_float(self) -> bool:
        """Returns whether it has the floating-point profile."""
        return "FP" in self.profiles

    def support_extension(self, extension: str) -> bool:
        """Returns whether it has this extension, such as ``int16``."""
        return extension in self.extensions

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TosaSpecification):
            return NotImplemented
        return self.version == other.version and self.profiles == other.profiles

    def __hash__(self) -> int:
        return hash((self.version, *self.profiles))

    def __repr__(self) -> str:
        limits = ["8k"] * self.level_8k + ["u55"] * self.is_U55_subset
        return "+".join([f"TOSA-{self.version}", *self.profiles, *self.extensions, *limits])
