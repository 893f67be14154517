"""Chooses the test cases of a compiled model's BundleIO file."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from torch_ethosu._api.execute import RealProgram
from torch_ethosu._api.samples import Sample
from torch_ethosu._api.spread import liveliest
from torch_ethosu.passes.fx.methods import method_of
from torch_ethosu.runtime.bundle import bundle


def bundle_samples(pte: bytes, samples: Iterable[Sample], one_per_method: bool) -> bytes:
    """Returns a ``.bpte`` that tests each sample, or each method's sample that varies most."""
    by_method: dict[str, list[Sample]] = defaultdict(list)
    for sample in samples:
        by_method[method_of(sample) or "forward"].append(sample)
    if not by_method:
        raise ValueError("a .bpte needs a test input, and there is none: give some data")
    calls = {}
    for name, own in by_method.items():
        chosen = [liveliest(own) or own[0]] if one_per_method else own
        calls[name] = map(RealProgram(pte, method=name).raw_inputs, chosen)
    return bundle(pte, calls)
