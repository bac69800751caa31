"""The commands and their flags."""

import re
from argparse import SUPPRESS, ArgumentParser, Namespace
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, NoReturn

from . import commands, early
from .values import (
    AS_TEXT,
    boolean,
    flags_in_file,
    folder,
    import_file,
    natural,
    picture,
    port,
    positive,
    temperature,
    text,
    threshold,
)

_FURTHER = """The other fields of UniversalTransformerConfig, the settings of its parts and the fields of
Seq2SeqTrainingArguments are flags too, such as --hidden-size 256, --vocab-size 4000, --max-steps 5000, --learning-rate
1e-3, --optim muon and --push-to-hub. After Ctrl-C or a kill, the same command resumes."""
_TASK_SETTINGS = """Any setting of the task, of UniversalTransformerConfig or of Seq2SeqTrainingArguments is a flag too,
such as --length 20, --hidden-size 128 or --max-steps 10. The same command resumes, and skips finished runs."""
_TAUGHT = """The confidence rule's settings and the fields of Seq2SeqTrainingArguments are flags too, such as
--num-train-epochs 3. With --halting none --num-encoder-steps N it makes a cut model. The same command resumes."""
_TASKS = """copy, reverse, addition, algorithmic (those three), parity, links, neural-gpu, babi, agreement,
lambada, translation or learning-to-execute"""
_DATA = "CSV, TSV, JSON Lines, JSON, Parquet, CoNLL or text, two aligned text files, or a data set's folder or Hub name"
_DATA += ". A causal model takes any number, and globs"
_HEAD = "text to text, a label for each text, a tag for each word, a symbol for each character, or a language model"

_PAIRS = "for a classifier: a text is two texts, typed as 'a | b'"
_TRIES = "for a solver: run a puzzle that did not halt again in another form, up to N times in all (default: 1)"
_TRUST = "run the file of parts that the model carries"
_SWITCH: dict[str, Any] = {"type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}  # YAML gives it a value
_LOOP = {
    "--num-encoder-steps N": "the most steps for an input token (default: 4)",
    "--num-decoder-steps N": "the most steps for an output token (default: 4)",
    "--layers-per-step N": "the layers of the block that loops (default: 1)",
    "--num-blocks N": "blocks with weights of their own, which take turns (default: 1)",
    "--num-prelude-layers N": "layers that run once before the loop (default: 0)",
    "--num-coda-layers N": "layers that run once after it (default: 0)",
    "--halting NAME": "the rule that stops a token, such as act, confidence, gate or none (default: act)",
    "--halting-threshold T": "lower it for fewer steps (default: 0.99)",
    "--ponder-weight W": "what a step costs in the loss (default: 0.01 under act, else 0.001)",
    "--input-injection [NAME]": "give each step the input: added, or by concat, answer or your part (default: false)",
    "--state-init NAME": "the first state: input, zeros or random (default: input)",
    "--step-embedding NAME": "what tells a step its number: sinusoidal, learned or none (default: sinusoidal)",
    "--norm-between-steps [BOOL]": "apply the final norm after every step (default: false)",
    "--max-extra-steps N": "train with up to N more steps, drawn for each batch (default: 0)",
    "--depth-distribution NAME": "how the depth is drawn: uniform or lognormal_poisson (default: uniform)",
    "--backprop-steps K": "only the last K steps carry gradients (default: all)",
    "--loss-at-every-step [BOOL]": "train every step to give the answer (default: false)",
}
_PUZZLES = {
    "--grid-shape N...": "the board that each row fills, such as 9 9 (default: a plain string)",
    "--position-embedding NAME": "grid, or neighbours for a cell that sees only those around it (default: grid)",
    "--steps-per-update N": "the steps that a row takes in one update (default: 4)",
    "--carry-updates N": "the most updates in which a row goes on from its last state (default: 12)",
    "--carry-pool N": "how many rows wait between their turns (default: 512)",
    "--reveal SHARE": "the most of a row's empty cells that is given away in training (default: 1)",
    "--spoil SHARE": "the rows that get a wrong clue in training, so that the model learns to doubt (default: 0.05)",
    "--change-weight W": "the loss's weight on a cell that the solution changes (default: 1, or 20 for 'answer')",
    "--permute-symbols [BOOL]": "rename the symbols at random, if they are interchangeable (default: false)",
}
_SETTING = "settings."  # before the names of the flags that the library reads, and whose types it knows


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a short form would stop working when a flag is added
        self._negative_number_matcher = re.compile(r"-\.?\d")  # as from Python 3.14, so that -1e-3 is a value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See '{self.prog} --help'.\n")


def parse(argv: list[str]) -> Namespace:
    parser = _Parser(prog="transformers-ut", description="Train, use and inspect Universal Transformers.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {version('transformers-ut')}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[Namespace], None], summary: str, **options: Any) -> ArgumentParser:
        subparser = subparsers.add_parser(run.__name__, help=summary, description=summary, **options)
        about = "run a Python file that registers your own parts; may be repeated"
        subparser.add_argument("--import", dest="imports", action="append", default=[], metavar="FILE", help=about)
        subparser.set_defaults(run=run)
        return subparser

    _train(command(commands.train, "train a model on a file", epilog=_FURTHER))
    _generate(command(commands.generate, "write a model's output for each input, one a line"))
    _evaluate(command(commands.evaluate, "score a model on a file"))
    _calibrate(
        command(commands.calibrate, "save in a model the quickest setting that scores nearly as well as its best")
    )
    _distill(command(commands.distill, "teach a fine-tuned tagger or classifier to halt, from texts", epilog=_TAUGHT))
    _preview(command(commands.preview, "show the rows that are read from a file, as JSON Lines"))
    _plot(command(commands.plot, "draw how a model thinks about a text"))
    _reproduce(command(commands.reproduce, "run one of the paper's experiments", epilog=_TASK_SETTINGS))
    _convert(command(commands.convert, "make a model from a looped or ordinary pretrained one, or from tensor2tensor"))
    _serve(command(commands.serve, "answer OpenAI's API over HTTP with a causal model, in Transformers' own server"))
    _export(command(commands.export, "write ONNX graphs of a model, and a script that runs them without torch"))

    if not argv or argv[0] not in subparsers.choices:
        return parser.parse_args(argv or ["--help"])
    chosen, flags = subparsers.choices[argv[0]], argv[1:]
    args = (
        _with_any_setting(chosen, flags) if argv[0] in ("train", "reproduce", "distill") else _with_texts(chosen, flags)
    )
    given = {name.removeprefix(_SETTING): value for name, value in vars(args).items() if name.startswith(_SETTING)}
    args.settings = {
        name: value if isinstance(value, str) or value[1:] else value[0] if value else "true"
        for name, value in given.items()
    }
    return args


def _with_texts(parser: ArgumentParser, words: list[str]) -> Namespace:
    # Intermixed parsing lets texts follow a flag, but mishandles "--".
    if "--" in words:
        cut = words.index("--")
        words[cut:] = [AS_TEXT + word if word.startswith("-") else word for word in words[cut + 1 :]]
    if _import_files(words) and parser.get_default("opens_model"):
        from ..inference.settings import part_settings

        for flag in {"--" + name.replace("_", "-") for name in part_settings()} - parser._option_string_actions.keys():
            _setting(parser.add_argument, flag, metavar="VALUE", help="a setting of a part")
    return parser.parse_intermixed_args(words)


def _with_any_setting(parser: ArgumentParser, words: list[str]) -> Namespace:
    """Any further flag is a setting. The library knows their types."""
    # Transformers spells its arguments with underscores, and people will spell ours so too.
    parted = (word.partition("=") if word.startswith("--") else ("", "", word) for word in words)
    words = [flag.replace("_", "-") + equals + value for flag, equals, value in parted]
    if path := getattr(parser.parse_known_args(words)[0], "config", None):
        words = flags_in_file(path) + words
    own, rest = parser.parse_known_args(words)
    further = dict.fromkeys(word.partition("=")[0] for word in rest if word.startswith("--") and word[2:3].isalpha())
    # A user's code may bring settings of its own.
    checked = further and not (own.imports or getattr(own, "trust_remote_code", None))
    known = early.setting_names(of_tasks="task" in own) if checked else None
    for flag in further:
        if (name := flag[2:].replace("-", "_")) in own or (known and name not in known):
            parser.error(f"unrecognized arguments: {flag}")
        _setting(parser.add_argument, flag, nargs="*")
    args = parser.parse_args(words)
    if missing := [f"--{name}" for name in ("train", "output") if getattr(args, name, "") is None]:  # also in the file
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    _import_files(words)
    return args


def _import_files(words: list[str]) -> list[str]:
    parser = _Parser(prog="transformers-ut", add_help=False)
    parser.add_argument("--import", dest="files", action="append", default=[])
    for file in (files := parser.parse_known_args(words)[0].files):
        import_file(file)
    return files


def _setting(add: Callable[..., Any], flag: str, **options: Any) -> None:
    add(flag, dest=_SETTING + flag[2:].replace("-", "_"), default=SUPPRESS, **options)


def _settings(add: Callable[..., Any], table: dict[str, str]) -> None:
    for usage, about in table.items():
        flag, value = usage.split()
        several = {"nargs": "+"} if value.endswith("...") else {}
        optional = {"nargs": "?", "const": "true"} if value.startswith("[") else {}
        _setting(add, flag, metavar=value.strip("[]."), help=about, **optional, **several)


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", nargs="+", metavar="FILE", help=f"required: {_DATA}")
    add("--output", type=folder, metavar="DIR", help="required: a new or empty folder for the model")
    add("--head", choices=commands.KINDS_OF_DATA, help=f"{_HEAD} (default: that of --from, or seq2seq)")
    add("--validation", nargs="+", metavar="FILE", help="data to score on (default: 5%% of the rows, up to 1,000)")
    add("--validation-split", metavar="NAME", help="the split of a data set to score on")
    add("--from", dest="start_from", metavar="MODEL", help="a model to fine-tune: ours, or of the BERT family")
    add("--trust-remote-code", **_SWITCH, help=_TRUST)
    add("--tokenizer", metavar="NAME", help="characters, words, subwords or a pretrained one (default: by text length)")
    add("--max-source-length", type=positive, metavar="N", help="cut sources to this many tokens (default: 512)")
    add("--max-target-length", type=positive, metavar="N", help="cut targets to this many tokens (default: 512)")
    add("--overwrite", **_SWITCH, help="replace the folder's model")
    add("--config", metavar="FILE", help="a YAML file of any of these flags; those given here win")
    add = parser.add_argument_group("the loop").add_argument
    _settings(add, _LOOP)
    add("--ponder-warmup-steps", type=natural, metavar="N", help="raise the ponder weight from 0 over N updates")
    add("--untied", **_SWITCH, help="give each step layers of its own, as a baseline")
    add = parser.add_argument_group("a corpus, with --head causal").add_argument
    add("--packing", **_SWITCH, help="fill each row with texts, which do not see each other (default: all but chats)")
    add("--streaming", **_SWITCH, help="read and tokenize as training goes; needs --max-steps")
    _settings(parser.add_argument_group("puzzles, with --head symbols").add_argument, _PUZZLES)
    _reading(parser)


def _generate(parser: ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("texts", nargs="*", type=text, metavar="TEXT", help="inputs (default: standard input's lines)")
    parser.add_argument("--input", metavar="FILE", help="a file of one input a line, or a table with a source column")
    parser.add_argument("--chat", action="store_true", help="each input is a user's message, and the output its answer")
    parser.add_argument("--pairs", action="store_true", help=_PAIRS)
    parser.add_argument("--json", action="store_true", help="write each output as a JSON object, with its steps")
    parser.add_argument("--tries", type=positive, metavar="N", help=_TRIES)
    add = parser.add_argument_group("sampling (default: none, so the likeliest tokens)").add_argument
    add("--temperature", type=temperature, metavar="T", help="below 1 for safer choices, above 1 for bolder ones")
    add("--top-k", type=positive, metavar="N", help="draw from the N likeliest tokens (default: 50)")
    add("--top-p", type=threshold, metavar="P", help="draw from the likeliest tokens that make up this share")
    add("--seed", type=natural, metavar="N", help="for the same draws again")
    _reading(parser, pairs=False)


def _evaluate(parser: ArgumentParser) -> None:
    _model(parser)
    add = _scoring(parser, split="test")
    about = "score at these halting thresholds (default: those that differ, timed beside fixed depths)"
    add("--sweep", nargs="*", type=threshold, metavar="T", help=about)
    add("--sweep-steps", nargs="+", type=positive, metavar="N", help="score with each number of steps as the most")
    add("--tries", type=positive, metavar="N", help=_TRIES)
    add("--plot-metric", metavar="NAME", help="the score to draw (default: the first)")


def _calibrate(parser: ArgumentParser) -> None:
    _model(parser, without=("--max-source-length", "--cache-steps", "--grid-shape"))
    add = _scoring(parser, split="validation")
    add("--max-drop", required=True, type=float, metavar="X", help="in the metric's units: 0.01 of accuracy, 1 of bleu")
    add("--metric", metavar="NAME", help="the score to keep (default: the first, plus chrf / 100 for text to text)")


def _distill(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a fine-tuned BERT, RoBERTa, DistilBERT, MiniLM or ALBERT, or one of ours")
    add("--data", required=True, metavar="FILE", help="texts like those that it will get: one a line, or a table")
    add("--output", required=True, type=folder, metavar="DIR", help="a new or empty folder for the model")
    about = (
        "the agreement with the source that may be lost, or the score if the data has labels (default: 0.05 at most)"
    )
    add("--max-drop", type=float, metavar="X", help=about)
    add("--validation", metavar="FILE", help="texts to calibrate on (default: up to a quarter of the data)")
    add("--overwrite", action="store_true", help="replace the folder's model")
    _reading(parser)


def _scoring(parser: ArgumentParser, split: str) -> Callable[..., Any]:
    add = parser.add_argument
    add("--data", required=True, nargs="+", metavar="FILE", help=_DATA)
    add("--json", action="store_true", help="write the results as JSON")
    add("--plot", type=picture, metavar="FILE", help="draw each setting's score against its cost: .png, .svg or .html")
    _reading(parser, split=split)
    return add


def _preview(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="FILE", help=_DATA)
    parser.add_argument("--head", choices=commands.KINDS_OF_DATA, help=f"{_HEAD} (default: seq2seq)")
    _reading(parser)


def _plot(parser: ArgumentParser) -> None:
    _model(parser, without=("--max-source-length", "--batch-size"))
    add = parser.add_argument
    add("text", type=text, metavar="TEXT", help="the input")
    add("--pairs", action="store_true", help=_PAIRS)
    add("--output", required=True, type=picture, metavar="FILE", help="the picture: .png, .svg or .html")
    add("--solution", type=text, metavar="TEXT", help="for a board: the right answer, so that wrong cells are marked")
    add("--kind", choices=("ponder", "attention"), help="what to draw (default: the steps, or a grid model's board)")


def _reproduce(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help=_TASKS)
    add(
        "--output", required=True, type=folder, metavar="DIR", help="the folder for the runs' models, cards and results"
    )
    add("--data", metavar="DIR", help="the publisher's archive or its folder, or a data set's name on the Hub")
    add("--preset", metavar="NAME", help="cpu, paper, or a YAML file like theirs (default: cpu)")
    add("--parts", nargs="+", metavar="NAME", help="parts of the task, such as qa1 qa2 (default: the preset's)")
    add("--models", nargs="+", metavar="NAME", help="such as act, fixed or transformer (default: the preset's)")
    add("--seeds", nargs="+", type=natural, metavar="N", help="a run for each (default: the preset's)")
    add("--validation-only", action="store_true", help="leave the test data alone, for trying settings")
    add("--overwrite", action="store_true", help="replace runs that had other settings")


def _convert(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model's folder or Hub name, or a folder with hparams.json")
    parser.add_argument(
        "--output", required=True, type=folder, metavar="DIR", help="a new or empty folder for the model"
    )
    parser.add_argument(
        "--halting",
        choices=("none", "act", "confidence"),
        help="for an encoder or a fold, to fine-tune (default: none)",
    )
    add = parser.add_argument_group("folding T5 or the Llama family (default: the model as it is)").add_argument
    add("--layers-per-step", type=positive, metavar="K", help="make a block of K layers that loops to the same depth")
    add("--fold", metavar="NAME", help="its layers: spread, first, last or average (default: spread)")
    add("--num-prelude-layers", type=int, metavar="N", help="first layers to keep before the loop; not T5 (default: 0)")
    add("--num-coda-layers", type=int, metavar="N", help="last layers to keep after it; not T5 (default: 0)")
    add = parser.add_argument_group("tensor2tensor").add_argument
    add("--target-space-id", type=int, metavar="N", help="the problem's SpaceID (default: as the files tell)")


def _export(parser: ArgumentParser) -> None:
    _model(parser, without=("--num-beams", "--max-new-tokens", "--device", "--max-source-length", "--batch-size"))
    parser.add_argument(
        "--output", required=True, type=folder, metavar="DIR", help="a new or empty folder for the export"
    )
    parser.add_argument("--int8", action="store_true", help="put in 8 bits the dense layers that keep their answers so")
    about = "inputs to judge --int8 on, as for generate --input (default: English sentences)"
    parser.add_argument("--data", dest="input", metavar="FILE", help=about)
    _reading(parser, pairs=False)


def _serve(parser: ArgumentParser) -> None:
    of_requests = ("--num-beams", "--max-new-tokens", "--max-source-length", "--batch-size")
    _model(parser, without=(*of_requests, "--num-encoder-steps", "--cache-steps", "--grid-shape"))
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, for this machine alone)")
    add("--port", type=port, default=8000, metavar="N", help="the port to listen on (default: 8000)")
    add("--max-model-len", type=positive, metavar="N", help="refuse prompts of N tokens (default: the model's context)")
    add("--cache-tokens", type=positive, metavar="N", help="room for all requests (default: a share of the memory)")


def _model(parser: ArgumentParser, without: tuple[str, ...] = ()) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder, or its name on the Hub")
    parser.add_argument("--trust-remote-code", action="store_true", help=_TRUST)
    parser.set_defaults(opens_model=True)
    group = parser.add_argument_group("running the model (default: as it was saved)")

    def add(flag: str, **options: Any) -> None:
        if flag not in without:
            group.add_argument(flag, **options)

    add("--num-beams", type=positive, metavar="N", help="the width of the beam search")
    add("--max-new-tokens", type=positive, metavar="N", help="the longest output")
    add("--num-encoder-steps", type=positive, metavar="N", help="the most steps for an input token")
    add("--num-decoder-steps", type=positive, metavar="N", help="the most steps for an output token")
    add("--halting-threshold", type=threshold, metavar="T", help="lower it for fewer steps")
    _setting(add, "--halting", metavar="NAME", help="another rule that needs no training: none, converged or kl")
    _setting(add, "--halted-keys", metavar="NAME", help="what a halted token shows to the others, such as last")
    _setting(add, "--cache-steps", metavar="K", help="keep K cache slots for each layer, reused in turn")
    _setting(add, "--grid-shape", metavar="N,N", help="for a solver: another grid than in training, such as 31,31")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    add("--max-source-length", type=positive, metavar="N", help="cut inputs to this many tokens")
    add("--batch-size", type=positive, metavar="N", help="inputs at a time (default: 32)")


def _reading(parser: ArgumentParser, pairs: bool = True, split: str = "train") -> None:
    add = parser.add_argument_group("reading (default: worked out from the file)").add_argument
    add("--source-column", metavar="NAME", help="the inputs' column, by name or number from 1, or several: 1,3")
    if pairs:
        add("--target-column", metavar="NAME", help="the column of outputs, labels or tags, or one for each label: 3,4")
        kinds = ("single_label_classification", "multi_label_classification", "regression")
        add("--problem-type", choices=kinds, metavar="NAME", help=f"a classifier's: {', '.join(kinds)}")
        add("--paragraphs", type=boolean, metavar="BOOL", help="whether a causal model's texts run to a blank line")
        # Where files follow without a flag, a switch would take the first for its value.
        switch = _SWITCH if "--config" in parser._option_string_actions else {"action": "store_const", "const": True}
        add("--running-text", **switch, help="for a causal model: each file's lines are one text, as in a book")
    add("--header", type=boolean, metavar="BOOL", help="true or false: whether a table has a row of column names")
    add("--delimiter", metavar="CHAR", help="what separates the cells, such as ';', tab, space, ' => ' or none")
    add("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")
    add("--subset", metavar="NAME", help="the subset of a data set")
    add("--split", metavar="NAME", help=f"the split of a data set (default: {split})")
