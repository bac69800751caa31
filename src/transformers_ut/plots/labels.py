"""Token ids as labels that a person can read, whatever the tokenizer."""

import unicodedata
from typing import Any

_LONGEST = 20
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_PIECES = "¹²³⁴"  # No character has more bytes.


def token_labels(tokenizer: Any, ids: list[int]) -> list[str]:
    """A label for each id. One that begins a word starts with a space; any other space is made visible."""
    names, special = tokenizer.convert_ids_to_tokens(ids), set(tokenizer.all_special_ids)
    labels: list[str] = []
    while (at := len(labels)) < len(ids):
        if names[at] is None:  # A model's vocabulary can be larger than its tokenizer's.
            labels.append(f" <id {ids[at]}>")
        elif ids[at] in special:
            labels.append(" " + readable(names[at]))
        else:
            labels += _next_labels(tokenizer, ids[at : at + len(_PIECES)], names[at])
    return labels


def readable(text: str, longest: int = _LONGEST) -> str:
    """One short line with nothing invisible in it: a line break, for one, is spelled `\\n`."""
    text = "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
    if text and unicodedata.category(text[0]).startswith("M"):
        text = "\N{DOTTED CIRCLE}" + text  # An accent needs something to sit on.
    return text if len(text) <= longest else text[: longest - 1] + "…"


def _next_labels(tokenizer: Any, ids: list[int], name: str) -> list[str]:
    """The label of the first id, or of the first few if they are the bytes of one character."""
    first = _spell(tokenizer, ids[:1])
    if _BROKEN in first:
        for count in range(2, len(ids) + 1):
            if _BROKEN not in (text := _spell(tokenizer, ids[:count])):
                label = _label(text)
                return [label + _PIECES[0], *(label.lstrip() + piece for piece in _PIECES[1:count])]
    return [_label(first or name)]


def _spell(tokenizer: Any, ids: list[int]) -> str:
    """The text of tokens in mid-sentence. Decoders treat a text's start apart, so this reads a second copy."""
    once, twice = (tokenizer.decode(ids * copies, clean_up_tokenization_spaces=False) for copies in (1, 2))
    return twice[len(once) :]


def _label(text: str) -> str:
    gap = " " if len(text) > 1 and text[0] == " " and text.strip(" ") else ""
    return gap + readable(text[len(gap) :].replace(" ", "\N{OPEN BOX}"))
