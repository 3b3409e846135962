"""What a manifest records of a text tower, and how texts are cleaned before its tokenizer sees them."""

import html
import string
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from vit_deploy.errors import BadInput
from vit_deploy.system.packages import require

USUAL_TEMPLATE = "a photo of a {}."

# Part of the artefact format, as the photographs are. They are short enough for any tower.
TEXTS = (
    "a photo of a cat.",
    "A ROCKET, At Dawn!",
    "crème brûlée",
    "it's 3:45 &amp; late",
    "  snake_case\tword ",
    "一只猫",
    "🚀 go",
    "cat",
)

Cleaning = Literal["repair", "underscores", "punctuation", "lower", "whitespace"]

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CLEANERS: dict[Cleaning, Callable[[str], str]] = {
    "repair": lambda text: html.unescape(html.unescape(require("ftfy", "text").fix_text(text))).strip(),
    "underscores": lambda text: text.replace("_", " "),
    "punctuation": lambda text: text.translate(_NO_PUNCTUATION),
    "lower": str.lower,
    "whitespace": lambda text: " ".join(text.split()),
}


@dataclass(frozen=True, kw_only=True)
class TextInfo:
    """The graph takes int64 `input_ids` and gives `embedding`. The tokenizer's file says how to pad and cut."""

    graph_file: str
    tokenizer_file: str
    cleaning: tuple[Cleaning, ...]  # in order
    max_tokens: int
    logit_scale: float  # times the cosine of an image and a text, it is their logit
    logit_bias: float | None  # with one, a label's score is a sigmoid; without, a softmax over the labels
    worst_cosine: float = 0  # with the source library's embeddings of `TEXTS`
    self_check: bytes = b""  # the graph's own, as little-endian float32


def cleaned(text: str, steps: Sequence[Cleaning]) -> str:
    for step in steps:
        text = _CLEANERS[step](text)
    return text


def is_blank(label: str) -> bool:
    """Returns whether it has only spaces and invisible characters, such as a zero-width space."""
    return all(unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cc", "Cf") for character in label)


def checked_templates(templates: str | Sequence[str] | None) -> tuple[str, ...]:
    listed = (templates,) if isinstance(templates, str) else tuple(templates or (USUAL_TEMPLATE,))
    for template in listed:
        if not isinstance(template, str) or "{}" not in template:
            raise BadInput(f"The `template` {template!r} has no {{}} to put the label in, as in {USUAL_TEMPLATE!r}.")
    return listed


def prompts(labels: Sequence[str], templates: Sequence[str]) -> list[str]:
    """Returns each label in each template, label by label."""
    return [template.replace("{}", label) for label in labels for template in templates]
