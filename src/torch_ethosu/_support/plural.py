"""Counted nouns, for messages and reports."""


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, such as "1 layer" or "1,200 layers"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
