"""The tables of docs/results.md, made from the runs in results/."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from string import Formatter

from transformers_ut.tasks.babi import SOLVED
from transformers_ut.tasks.task import Result

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "results.md"
MODELS = {
    "loop": "loop",
    "neural-gpu": "Neural GPU reduction",
    "untied": "untied",
    "act": "ACT",
    "fixed": "fixed",
    "transformer": "Transformer",
    "early-exit": "early exit",
    "paper-act": "ACT, paper's recipe",
    "paper-fixed": "fixed, paper's recipe",
    "paper-transformer": "Transformer, paper's recipe",
}
Rows = list[list[str]]


def results() -> list[Result]:
    return [json.loads(path.read_text()) for path in sorted((ROOT / "results").rglob("*.json"))]


def _runs(runs: list[Result], task: str, part: str, model: str) -> list[Result]:
    return [run for run in runs if (run["task"], run["part"], run["model"]) == (task, part, model)]


def _cell(tests: list[Result], form: str) -> str:
    """Each figure of `form` as the mean over the seeds' tests, then their range if they differ as written."""

    def figure(match: re.Match[str]) -> str:
        name, _, style = match[1].partition(":")
        values = [Formatter().get_field(name, (), test)[0] for test in tests]
        mean, low, high = (format(of(values), style) for of in (fmean, min, max))
        return mean if low == high else f"{mean} ({low}\N{EN DASH}{high})"

    return re.sub(r"\{(.*?)\}", figure, form) if tests else "not run"


def _tests(runs: list[Result]) -> list[Result]:
    return [run["test"] for run in runs]


def _span(values: list[float]) -> str:
    low, high = round(min(values)), round(max(values))
    return f"{low:,}" if low == high else f"{low:,}\N{EN DASH}{high:,}"


def _budget(runs: list[Result]) -> list[str]:
    return [_span([run[name] for run in runs]) for name in ("parameters", "seconds")]


def _budget_headings(runs: list[Result]) -> list[str]:
    return ["parameters", f"seconds for {_span([run['updates'] for run in runs])} updates"]


def _seeds(runs: list[Result]) -> str:
    seeds = len({run["seed"] for run in runs})
    return f", {seeds} seeds" if seeds > 1 else ""


def _name(runs: list[Result]) -> str:
    return MODELS[runs[0]["model"]] + _seeds(runs)


@dataclass
class Comparison:
    """A row for each of paper's models and each of ours."""

    task: str
    columns: dict[str, tuple[str, str]]  # heading -> the part, and how to write its test figures
    paper: dict[str, list[str]] = field(default_factory=dict)

    def __call__(self, everything: list[Result]) -> Rows:
        parts = {part for part, _ in self.columns.values()}
        runs = [run for run in everything if run["task"] == self.task and run["part"] in parts]
        rows = [["", *self.columns, *_budget_headings(runs)]]
        rows += [[f"paper's {name}", *cells] for name, cells in self.paper.items()]
        for model in MODELS:
            if own := [run for run in runs if run["model"] == model]:
                seeds = [[run for run in own if run["part"] == part] for part, _ in self.columns.values()]
                forms = [form for _, form in self.columns.values()]
                cells = [_cell(_tests(each), form) for each, form in zip(seeds, forms, strict=True)]
                rows.append([_name(own), *cells, *_budget(own)])
        return rows


def _interleaved(runs: list[Result]) -> Rows:
    rows = Comparison("neural-gpu", _of("interleaved", _BITS))(runs)
    tests = _tests(_runs(runs, "neural-gpu", "interleaved", "neural-gpu"))
    longer = [_cell(tests, form.replace(":", "_with_twice_the_steps:")) for form in _BITS.values()]
    return [*rows[:2], ["the same models, with twice the steps", *longer], *rows[2:]]


def _all_tasks(runs: list[Result]) -> Result:
    """Of one seed's runs. A task's error is that of its own model if it has one, or else the joint model's."""
    joint_first = sorted(runs, key=lambda run: run["part"] != "joint-renamed")
    errors = {each["task"]: each["error"] for run in joint_first for each in run["test"]["by_task"]}.values()
    return {"error": fmean(errors), "solved": sum(error <= SOLVED for error in errors)}


def _babi(runs: list[Result]) -> Rows:
    runs = [run for run in runs if run["task"] == "babi" and "-1k" not in run["part"]]
    rows = [["", "one model", "with own models", "tasks solved then", *_budget_headings(runs)]]
    paper = {"ACT": ["0.29%", "0.21%"], "UT": ["0.47%", "0.23%"], "Transformer": ["22.1%", "15.2%"]}
    rows += [[f"paper's {name}", *cells] for name, cells in paper.items()]
    for model in ("loop", "transformer"):
        joint, own = _runs(runs, "babi", "joint-renamed", model), [run for run in runs if run["model"] == model]
        seeds = [_all_tasks([run for run in own if run["seed"] == each["seed"]]) for each in joint]
        errors = [_cell(tests, "{error:.2%}") for tests in (_tests(joint), seeds)]
        rows.append([_name(joint), *errors, _cell(seeds, "{solved:.3g}"), *_budget(own)])
    return rows


def _babi_ponder(runs: list[Result]) -> Rows:
    rows = [["facts needed", "1", "2", "3"], ["paper's ACT: steps", "2.3", "3.1", "3.8"]]
    for seeds in (_runs(runs, "babi", "joint-renamed", "loop"), _runs(runs, "babi", "joint-1k", "act")):
        for figure, form in (("steps", "{mean_steps:.2f}"), ("error", "{error:.1%}")):
            cells = [_cell([test["by_task"][at] for test in _tests(seeds)], form) for at in range(3)]
            rows.append([f"{_name(seeds)}: {figure}", *cells])
    return rows


def _depths(runs: list[Result]) -> Rows:
    tests = _tests(_runs(runs, "translation", "translation", "loop"))
    names = ["{num_encoder_steps} + {num_decoder_steps}".format(**each) for each in tests[0]["by_depth"]]
    columns = [*map(list, zip(*(test["by_depth"] for test in tests), strict=True)), tests]
    rows = [["encoder + decoder steps", *names, "2 + 4, with halting"]]
    return rows + [[name, *(_cell(column, form) for column in columns)] for name, form in _BLEU.items()]


_BLEU = {"sacreBLEU": "{bleu:.1f}", "mean steps": "{mean_steps:.2f}"}
_TRANSLATION = _BLEU | {"sentences/s": "{sentences_a_second:.0f}"}
_BITS = {f"{n} bits": f"{{sequence_accuracy_{n}:.3f}}" for n in (8, 16, 80)}
_PARITY = {f"{n} bits": f"{{by_length[{at}][sequence_accuracy]:.3f}}" for n, at in ((32, 1), (64, 3), (320, 6))}
_PARITY |= {"correlation of place and steps": "{correlation_of_place_and_steps:.3f}"}
_LINKS = {f"{n} links": f"{{by_depth[{at}][sequence_accuracy]:.3f}}" for n, at in ((8, 1), (16, 3), (32, 5))}
_LINKS |= {"correlation of depth and steps": "{correlation_of_depth_and_steps:.3f}"}
_LAMBADA = {name: f"{{{name}_perplexity:,.0f}}/{{{name}_accuracy:.3f}}" for name in ("control", "test")}
_LAMBADA |= {"mean steps": "{mean_steps:.2f}"}


def _of(part: str, forms: dict[str, str]) -> dict[str, tuple[str, str]]:
    return {heading: (part, form) for heading, form in forms.items()}


def _each(parts: str, form: str) -> dict[str, tuple[str, str]]:
    return {part: (part, form) for part in parts.split()}


TABLES: dict[str, Callable[[list[Result]], Rows]] = {
    "parity": Comparison("parity", _of("parity", _PARITY)),
    "links": Comparison("links", _of("links", _LINKS)),
    "algorithmic": Comparison(
        "algorithmic",
        _each("copy reverse addition", "{sequence_accuracy:.3f}"),
        {"UT": ["0.35", "0.46", "0.02"], "Transformer": ["0.03", "0.06", "0.00"]},
    ),
    "interleaved": _interleaved,
    "learning-to-execute": Comparison(
        "learning-to-execute",
        _each("copy double reverse program control addition", "{sequence_accuracy:.2f}"),
        {
            "UT": ["1.00", "1.00", "1.00", "0.63", "1.00", "1.00"],
            "Transformer": ["0.63", "0.55", "0.26", "0.29", "0.66", "1.00"],
        },
    ),
    "babi": _babi,
    "babi-ponder": _babi_ponder,
    "lambada": Comparison(
        "lambada",
        _of("lambada", _LAMBADA),
        {"ACT": ["", "142", "8.2"], "UT": ["", "319", "6"], "Transformer": ["", "7,321"]},
    ),
    "translation": Comparison(
        "translation",
        _of("translation", _TRANSLATION),
        {"UT, WMT14": ["28.9"], "Transformer, WMT14": ["28.0"]},
    ),
    "depths": _depths,
}


def _markdown(rows: Rows) -> str:
    heading, *body = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([heading, f"|---|{'--:|' * (len(rows[0]) - 1)}\n", *body])


def page() -> str:
    """The page, with the table after each `<!-- name -->` made anew."""
    everything = results()
    return re.sub(
        r"(<!-- ([\w-]+) -->\n\n)(?:\|.*\n)*",
        lambda match: match[1] + _markdown(TABLES[match[2]](everything)),
        PAGE.read_text(),
    )
