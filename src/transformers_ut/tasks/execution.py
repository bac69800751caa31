"""Learning to Execute (Zaremba and Sutskever 2014): recall a string of digits, or print what a program prints."""

import random
import string
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedModel

from ..errors import UsageError
from .rows import generated
from .strings import Strings, accuracies
from .task import Row, new_tokenizer

_RECALL = {"copy": lambda text: text, "double": lambda text: text * 2, "reverse": lambda text: text[::-1]}
_OPERATIONS = {
    "addition": ("add",),
    "control": ("add", "subtract", "choose"),
    "program": ("add", "subtract", "multiply", "choose", "assign", "loop"),
}
_ALPHABET = string.digits + string.ascii_lowercase + " \n()+-*<>=:"


class _Program:
    """Wraps a number in operation after operation, and tracks its value, so that no program has to be run."""

    def __init__(self, digits: int, rng: random.Random) -> None:
        self.digits, self.rng = digits, rng
        self.lines: list[str] = []
        self.names = rng.sample(string.ascii_lowercase.replace("x", ""), 25)  # x counts the loops
        self.value = self._number()
        self.code = str(self.value)

    def add(self) -> None:
        self._combine("+", number := self._number())
        self.value += number

    def subtract(self) -> None:
        number = self._number()
        self.code, self.value = f"({self.code}-{number})", self.value - number

    def multiply(self) -> None:
        self._combine("*", factor := self._small())
        self.value *= factor

    def choose(self) -> None:
        left, right, sign, other = self._number(), self._number(), self.rng.choice("<>"), self._number()
        first, second = self.rng.sample([(self.code, self.value), (str(other), other)], 2)
        self.code = f"({first[0]} if {left}{sign}{right} else {second[0]})"
        self.value = (first if (left < right if sign == "<" else left > right) else second)[1]

    def assign(self) -> None:
        self._name()
        self.add()

    def loop(self) -> None:
        self._name()
        times, sign, number = self._small(), self.rng.choice("+-"), self._number()
        self.lines.append(f"for x in range({times}):{self.code}{sign}={number}")
        self.value += times * number * (1 if sign == "+" else -1)

    def _name(self) -> None:
        name = self.names.pop()
        self.lines.append(f"{name}={self.code}")
        self.code = name

    def _combine(self, sign: str, number: int) -> None:
        self.code = f"({sign.join(self.rng.sample([self.code, str(number)], 2))})"

    def _number(self) -> int:
        return self.rng.randrange(1, 10**self.digits)

    def _small(self) -> int:
        """Factors and loop counts stay small, so that a program can be worked out in one reading."""
        return self.rng.randint(1, 4 * self.digits)


def example(problem: str, length: int, nesting: int, rng: random.Random) -> Row:
    """`length` is the number of digits in the string, or in each number of the program."""
    if problem in _RECALL:
        digits = "".join(rng.choices(string.digits, k=length))
        return {"source": digits, "target": _RECALL[problem](digits)}
    program = _Program(length, rng)
    for _ in range(nesting):
        getattr(program, rng.choice(_OPERATIONS[problem]))()
    return {"source": "\n".join([*program.lines, f"print({program.code})"]), "target": str(program.value)}


@dataclass
class Execution(Strings):
    length: int = 5
    nesting: int = 2
    validation_rows: int = 300
    test_rows: int = 1000

    parts = (*_RECALL, *_OPERATIONS)
    summary = (
        "It recalls a string of digits, or writes what a short Python program prints. The data is generated, after "
        "Zaremba and Sutskever 2014, Learning to Execute, and has only a few kinds of statement."
    )

    def load(self, rows: int, seed: int) -> dict[str, Any]:
        if self.nesting > 25:
            raise UsageError(f"`nesting` must be at most 25, as variables have one letter; got {self.nesting}.")
        self.tokenizer = new_tokenizer([_ALPHABET], "characters")
        self.validation = self._hardest("validation", self.validation_rows)
        self._test = self._hardest("test", self.test_rows)
        held_out = {row["source"] for row in [*self.validation, *self._test]}

        def mixed(rng: random.Random, _: float) -> Row:
            # Sizes are mixed, with no curriculum. Small programs are few enough to come up again by chance.
            for _ in range(100):
                row = example(self.part, rng.randint(1, self.length), rng.randint(1, self.nesting), rng)
                if row["source"] not in held_out:
                    return row
            raise UsageError("Nearly every example of this size is held out. Raise `length` or `nesting`.")

        self.training = generated(f"training {seed}", rows, mixed)
        return {"vocab_size": len(self.tokenizer)}

    def longest_output(self, source: str) -> int:
        return 2 * len(source) + 1 if self.part == "double" else len(source) + 1

    def test(self, model: PreTrainedModel) -> dict[str, Any]:
        return {
            **accuracies(self._test, self.write(model, self._test)),
            "mean_steps": self.mean_steps(model, self._test),
        }

    def _hardest(self, name: str, rows: int) -> list[Row]:
        return list(generated(name, rows, lambda rng, _: example(self.part, self.length, self.nesting, rng)))
