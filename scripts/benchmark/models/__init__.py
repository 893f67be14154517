"""Deterministic workloads of the kind that people deploy on an Ethos-U."""

from torch_ethosu.scripts.benchmark.models import audio, pretrained, tiny, transformers, vision
from torch_ethosu.scripts.benchmark.models.workload import REGISTRY, Workload, load

__all__ = ["REGISTRY", "Workload", "audio", "load", "pretrained", "tiny", "transformers", "vision"]
