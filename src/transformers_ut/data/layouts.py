"""What each head reads, and the names that its columns usually have in users' data."""

from dataclasses import dataclass
from itertools import product

JOINER = " | "  # between the parts of one source: it can be typed on one line, and no tokenizer drops it


@dataclass(frozen=True)
class Layout:
    noun: str  # what a row is called in a message
    columns: tuple[str, str]  # of the data set that comes out: for the source and, if there is one, the target
    usual: tuple[tuple[str, str], ...]  # a source's name, and a target's that goes with it
    spans: tuple[tuple[str, ...], ...] = ()  # columns that make one source together

    def usual_names(self, role: str) -> set[str]:
        return {pair[role == "target"] for pair in self.usual}


PAIRS = Layout(
    "pairs",
    ("source", "target"),
    (
        ("source", "target"),
        ("src", "tgt"),
        ("src", "trg"),
        ("input", "output"),
        ("inputs", "targets"),
        ("inputs", "outputs"),
        ("source_text", "target_text"),
        ("input_text", "target_text"),
        ("input_text", "output_text"),
        ("question", "answer"),
        ("prompt", "completion"),
        ("prompt", "response"),
        ("text", "summary"),
    ),
    (("instruction", "input"), ("instruction", "context"), ("instruction",)),
)
LABELLED = Layout(
    "labelled texts",
    ("source", "label"),
    (("source", "target"), ("input", "output"), *product(("text", "sentence"), ("label", "labels"))),
    (
        ("premise", "hypothesis"),
        ("sentence1", "sentence2"),
        ("sentence_a", "sentence_b"),
        ("question1", "question2"),
        ("question", "sentence"),
        ("text1", "text2"),
        ("text_a", "text_b"),
        ("title", "content"),
    ),
)
TAGGED = Layout(
    "sentences",
    ("words", "tags"),
    tuple(product(("tokens", "words", "token", "word"), ("ner_tags", "tags", "labels", "ner", "tag", "label"))),
)
SYMBOLS = Layout(
    "pairs of strings",
    ("source", "solution"),
    (*product(("puzzle", "puzzles", "quiz", "quizzes"), ("solution", "solutions")), *PAIRS.usual),
)
TEXTS = Layout("texts", ("source", ""), (("text", ""), ("content", ""), ("document", ""), ("sentence", "")))
