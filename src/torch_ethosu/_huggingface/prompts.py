"""Turns prompts and calibration texts into the tokens that follow a model's fixed prefix."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

Text = str | Sequence[int] | torch.Tensor

#: The most calibration tokens that are used, beside one text that fills the context.
_MOST_TOKENS = 4096
_MOST_TEXTS_READ = 10_000


def eos_tokens(model: Any) -> set[int]:
    """Returns the tokens that end a text."""
    for config in (getattr(model, "generation_config", None), model.config.get_text_config()):
        if (eos := getattr(config, "eos_token_id", None)) is not None:
            return {eos} if isinstance(eos, int) else set(eos)
    return set()


class Prompts:
    """A tokenizer, if there is one, and the tokens that every text starts with.

    With a system prompt, a text is the user's message in the tokenizer's chat template.
    """

    def __init__(
        self, model: Any, tokenizer: Any, prefix: Text | None, system_prompt: str | None
    ) -> None:
        if prefix is not None and system_prompt is not None:
            raise ValueError("give either prefix or system_prompt, not both")
        self.tokenizer, self._system_prompt = tokenizer, system_prompt
        self._vocabulary = model.get_input_embeddings().weight.shape[0]
        if system_prompt is not None:
            self.prefix = self._chat_prefix()
        elif prefix is None or isinstance(prefix, str):
            first, rest = self._first_token(model), self._plain(prefix) if prefix else []
            self.prefix = rest if rest[:1] == [first] else [first, *rest]
        else:
            self.prefix = self._plain(prefix)

    def _first_token(self, model: Any) -> int:
        """Returns the token that starts a text, or else the one that ended the text before."""
        sources = (self.tokenizer, model.config.get_text_config())
        for name, source in itertools.product(("bos_token_id", "eos_token_id"), sources):
            token = getattr(source, name, None)
            if isinstance(token, int) and 0 <= token < self._vocabulary:
                return token
        raise ValueError("the model names no token that starts a text: give one as prefix=[token]")

    def _plain(self, text: Text) -> list[int]:
        """Returns the tokens of a text, with none added."""
        if isinstance(text, str):
            if self.tokenizer is None:
                raise ValueError("text needs a tokenizer: give tokenizer=, or lists of token ids")
            text = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        try:
            ids = torch.as_tensor(text)
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"expected a string or token ids, not {type(text).__name__}") from error
        is_one_row = ids.dim() == 1 or (ids.dim() == 2 and len(ids) == 1)
        if not is_one_row or (ids.numel() and (ids.is_floating_point() or ids.dtype is torch.bool)):
            raise TypeError(
                f"token ids must be one row of integers, not {ids.dtype} of {list(ids.shape)}"
            )
        tokens = ids.flatten().tolist()
        for token in tokens:
            if not 0 <= token < self._vocabulary:
                raise ValueError(f"token {token} is not in the vocabulary of {self._vocabulary}")
        return tokens

    def _chat(self, message: str) -> list[int]:
        """Returns the tokens of a chat, up to where the answer to this message starts."""
        chat = [
            {"role": "system", "content": self._system_prompt},
            {"role": "user", "content": message},
        ]
        return self._plain(
            self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        )

    def _chat_prefix(self) -> list[int]:
        """Returns the tokens that a chat starts with, whatever the user's message starts with."""
        if not isinstance(self._system_prompt, str):
            raise TypeError(f"system_prompt must be a string, not {self._system_prompt!r}")
        if not getattr(self.tokenizer, "chat_template", None):
            raise ValueError(
                "system_prompt needs a tokenizer with a chat template: give plain text as prefix"
            )
        chats = [self._chat(message) for message in ("", "a", "Z", "1", "?", " x", "\nx", "\tx")]
        columns = zip(*chats, strict=False)
        return [each[0] for each in itertools.takewhile(lambda x: len(set(x)) == 1, columns)]

    def tokens(self, prompt: Text) -> list[int]:
        """Returns the tokens that follow the prefix. Token ids are taken as they are."""
        if self._system_prompt is None or not isinstance(prompt, str):
            return self._plain(prompt)
        tokens = self._chat(prompt)
        if tokens[: len(self.prefix)] != self.prefix:
            raise ValueError("with this prompt, the chat does not start with the compiled prefix")
        return tokens[len(self.prefix) :]

    def _calibration_tokens(self, text: Text) -> list[int]:
        """Returns a text's tokens. In a chat, its first third is the message to the model."""
        if self._system_prompt is None or not isinstance(text, str) or not text.strip():
            return self._plain(text)
        words = text.split(" ")
        message, answer = (
            " ".join(part) for part in (words[: len(words) // 3 + 1], words[len(words) // 3 + 1 :])
        )
        return self.tokens(message) + self._plain(answer)

    def calibration(self, texts: str | Iterable[Text], room: int) -> list[list[int]]:
        """Returns texts of up to ``room`` tokens. The last has that many, to show each position."""
        if isinstance(texts, str):
            texts = [texts]
        if not isinstance(texts, Iterable):
            raise TypeError(
                "calibration must be text, or an iterable of texts or of lists of token ids, "
                f"not {type(texts).__name__}"
            )
        rows = map(self._calibration_tokens, itertools.islice(texts, _MOST_TEXTS_READ))
        parts = [row[at : at + room] for row in rows for at in range(0, len(row), room)]
        if not parts:
            raise ValueError("the calibration text is empty")
        parts = parts[:: -(-sum(map(len, parts)) // _MOST_TOKENS)]
        parts.sort(key=lambda part: len(part) == room)
        if len(parts[-1]) < room:
            parts.append(list(itertools.islice(itertools.cycle(itertools.chain(*parts)), room)))
        return parts
