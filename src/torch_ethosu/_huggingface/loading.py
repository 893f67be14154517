"""Loads and copies Hugging Face models, and refuses those that cannot work."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch
from torch import nn

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def import_transformers() -> Any:
    """Returns the ``transformers`` package, or says how to install it."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError(
            "Hugging Face models need the transformers package: "
            "pip install 'torch-ethosu[huggingface]'"
        ) from error
    return transformers


def is_name(source: Any) -> bool:
    """Returns whether this is a name on the hub or a folder, and not a loaded object."""
    return isinstance(source, str | os.PathLike)


def load_model(source: Any, auto_class: str) -> Any:
    """Returns the model itself, or else loads it by name with this class of ``transformers``."""
    transformers = import_transformers()
    if is_name(source):
        return getattr(transformers, auto_class).from_pretrained(source, dtype=torch.float32)
    if not isinstance(source, transformers.PreTrainedModel):
        raise TypeError(
            "the model must be a transformers model, its name on the hub or its folder, "
            f"not {type(source).__name__}"
        )
    return source


def load_companion(given: Any, model: Any, class_name: str) -> Any:
    """Returns the given tokenizer or processor, or else the model's own, if it has one."""
    loader = getattr(import_transformers(), class_name)
    if given is not None:
        return loader.from_pretrained(os.fspath(given)) if is_name(given) else given
    try:
        return loader.from_pretrained(model.name_or_path) if model.name_or_path else None
    except (OSError, ValueError, TypeError):  # token ids still work, and text says what it needs
        return None


def float_copy(model: Any, attention: str) -> Any:
    """Returns a float32 copy in eval mode, on the CPU, with this attention implementation.

    Weights that are float32 on the CPU already are shared, so they must not be written.
    """
    if getattr(model.config, "quantization_config", None):
        raise refusal(model, "its weights are quantized already. Load the float checkpoint")
    if any(weight.is_meta for weight in model.parameters()):
        raise refusal(model, "some of its weights are not loaded. Load it without device_map")
    weights = {
        id(weight): nn.Parameter(weight.detach().to("cpu", torch.float32), requires_grad=False)
        for weight in model.parameters()
    }
    result = copy.deepcopy(model, weights).to("cpu", torch.float32).eval()
    result.set_attn_implementation(attention)
    return result


def refusal(model: Any, cause: str) -> NotImplementedError:
    """Returns the error for a model that is not supported."""
    return NotImplementedError(f"{type(model).__name__} is not supported: {cause}")


def check_causal(model: Any) -> None:
    """Raises if the config shows that a KV cache is not all the state that the model needs."""
    config = model.config.get_text_config()
    if model.config.is_encoder_decoder:
        raise refusal(model, "it has an encoder. For Whisper, use compile_whisper")
    if model.get_output_embeddings() is None:
        raise refusal(model, "it gives no logits. Load it with AutoModelForCausalLM")
    if others := set(getattr(config, "layer_types", None) or ()) - _ATTENTION_LAYERS:
        kinds = " and ".join(sorted(others))
        raise refusal(model, f"it has {kinds} layers, and only full and sliding attention work")
    if any((getattr(config, name, None) or 0) > 1 for name in _EXPERT_COUNTS):
        raise refusal(model, "it is a mixture of experts, and an NPU's weights are fixed")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raises unless an argument is a whole number of at least ``least``."""
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ValueError(f"{name} is {value!r}, and must be a whole number of at least {least}")
