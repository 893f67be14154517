"""Hugging Face language models and Whisper, as programs with several methods and a KV cache.

A copy of the model keeps its own ``forward``. Its attention, linear layers and embeddings are
replaced by modules that suit the NPU, and the result goes to ``compile``. ``transformers`` is
imported only when it is needed.

May import: _support, passes.fx, quantizer, backends, _report, _api.
"""
