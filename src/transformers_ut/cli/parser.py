"""The commands and their flags."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, NoReturn

from . import commands
from .values import boolean, flags_in_file, natural, picture, positive, text, threshold

_FURTHER = """The fields of UniversalTransformerConfig that shape the model, and those of Seq2SeqTrainingArguments, are
flags too, such as --max-steps 5000, --learning-rate 1e-3, --optim muon, --hidden-size 256, --num-decoder-steps 8,
--vocab-size 4000, --push-to-hub and --hub-model-id me/my-model. After Ctrl-C or a kill, the same command resumes."""
_TASK_SETTINGS = """Any setting of the task, of UniversalTransformerConfig or of Seq2SeqTrainingArguments is a flag too,
such as --length 20, --hidden-size 128 or --max-steps 10. The same command resumes, and skips finished runs."""
_TASKS = """copy, reverse, addition, algorithmic (those three), parity, links, neural-gpu, babi, agreement,
lambada, translation or learning-to-execute"""
_DATA = "CSV, TSV, JSON Lines, JSON, Parquet, CoNLL or text, two aligned text files, or a data set's folder or Hub name"
_HEAD = "text to text, a label for each text, a tag for each word, or a language model"


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # a short form would stop working when a flag is added
        self._negative_number_matcher = re.compile(r"-\.?\d")  # as from Python 3.14, so that -1e-3 is a value

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message}. See '{self.prog} --help'.\n")


def parse(argv: list[str]) -> Namespace:
    parser = _Parser(prog="transformers-ut", description="Train, use and inspect Universal Transformers.")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: Callable[[Namespace], None], summary: str, **options: Any) -> ArgumentParser:
        subparser = subparsers.add_parser(run.__name__, help=summary, description=summary, **options)
        subparser.set_defaults(run=run)
        return subparser

    _train(command(commands.train, "train a model on a file", epilog=_FURTHER))
    _generate(command(commands.generate, "write a model's output for each input, one a line"))
    _evaluate(command(commands.evaluate, "score a model on a file"))
    _preview(command(commands.preview, "show the rows that are read from a file, as JSON Lines"))
    _plot(command(commands.plot, "draw how a model thinks about a text"))
    _reproduce(command(commands.reproduce, "run one of the paper's experiments", epilog=_TASK_SETTINGS))
    _convert(command(commands.convert, "make a model from ALBERT, Llama, Mistral, Qwen2, T5 or tensor2tensor"))

    if not argv or argv[0] not in subparsers.choices:
        return parser.parse_args(argv or ["--help"])
    chosen, flags = subparsers.choices[argv[0]], argv[1:]
    if argv[0] not in ("train", "reproduce"):
        # Intermixed parsing lets texts follow a flag, but mishandles "--". A leading space also makes a word a text.
        if "--" in flags:
            cut = flags.index("--")
            flags[cut:] = [f" {word}" if word.startswith("-") else word for word in flags[cut + 1 :]]
        return chosen.parse_intermixed_args(flags)

    return _with_settings(chosen, flags)


def _with_settings(parser: ArgumentParser, words: list[str]) -> Namespace:
    """Any further flag is a setting. The library knows their names and types, from fields that need torch to list."""
    # Transformers spells its arguments with underscores, and people will spell ours so too.
    parted = (word.partition("=") if word.startswith("--") else ("", "", word) for word in words)
    words = [flag.replace("_", "-") + equals + value for flag, equals, value in parted]
    if path := getattr(parser.parse_known_args(words)[0], "config", None):
        words = flags_in_file(path) + words
    own, rest = parser.parse_known_args(words)
    for flag in dict.fromkeys(word.partition("=")[0] for word in rest if word.startswith("--") and word[2:3].isalpha()):
        if flag[2:].replace("-", "_") in own:
            parser.error(f"unrecognized arguments: {flag}")
        parser.add_argument(flag, nargs="*")
    args = parser.parse_args(words)
    if missing := [f"--{name}" for name in ("train", "output") if getattr(args, name, "") is None]:  # also in the file
        parser.error(f"the following arguments are required: {', '.join(missing)}")
    given = {name: values for name, values in vars(args).items() if name not in own}
    args.settings = {name: values if values[1:] else values[0] if values else "true" for name, values in given.items()}
    return args


def _train(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--train", nargs="+", metavar="FILE", help=f"required: {_DATA}")
    add("--output", metavar="DIR", help="required: a new or empty folder for the model")
    add("--head", choices=commands.KINDS_OF_DATA, help=f"{_HEAD} (default: that of --from, or seq2seq)")
    add("--validation", nargs="+", metavar="FILE", help="data to score on (default: 5%% of the rows, up to 1,000)")
    add("--validation-split", metavar="NAME", help="the split of a data set to score on")
    add("--from", dest="start_from", metavar="MODEL", help="a model of any head to fine-tune")
    add("--tokenizer", metavar="NAME", help="characters, words, subwords or a pretrained one (default: by text length)")
    add("--max-source-length", type=positive, metavar="N", help="cut sources to this many tokens (default: 512)")
    add("--max-target-length", type=positive, metavar="N", help="cut targets to this many tokens (default: 512)")
    add("--ponder-warmup-steps", type=natural, metavar="N", help="raise the ponder weight from 0 over N updates")
    add("--overwrite", type=boolean, nargs="?", const=True, metavar="BOOL", help="replace the folder's model")
    add("--config", metavar="FILE", help="a YAML file of any of these flags; those given here win")
    _reading(parser)


def _generate(parser: ArgumentParser) -> None:
    _model(parser)
    parser.add_argument("texts", nargs="*", type=text, metavar="TEXT", help="inputs (default: standard input's lines)")
    parser.add_argument("--input", metavar="FILE", help="a file of one input a line, or a table with a source column")
    add = parser.add_argument_group("sampling (default: none, so the likeliest tokens)").add_argument
    add("--temperature", type=float, metavar="T", help="below 1 for safer choices, above 1 for bolder ones")
    add("--top-k", type=positive, metavar="N", help="draw from the N likeliest tokens (default: 50)")
    add("--top-p", type=threshold, metavar="P", help="draw from the likeliest tokens that make up this share")
    add("--seed", type=natural, metavar="N", help="for the same draws again")
    _reading(parser, pairs=False)


def _evaluate(parser: ArgumentParser) -> None:
    _model(parser)
    add = parser.add_argument
    add("--data", required=True, nargs="+", metavar="FILE", help=_DATA)
    add("--json", action="store_true", help="write the results as JSON")
    add(
        "--sweep", nargs="*", type=threshold, metavar="T", help="score at each halting threshold (default: 0.1 to 0.99)"
    )
    add("--plot", type=picture, metavar="FILE", help="sweep, and draw quality against compute: .png, .svg or .html")
    add("--plot-metric", metavar="NAME", help="the score to draw (default: the first)")
    _reading(parser)


def _preview(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="+", metavar="FILE", help=_DATA)
    parser.add_argument("--head", choices=commands.KINDS_OF_DATA, help=f"{_HEAD} (default: seq2seq)")
    _reading(parser)


def _plot(parser: ArgumentParser) -> None:
    _model(parser, batches=False)
    add = parser.add_argument
    add("text", type=text, metavar="TEXT", help="the input")
    add("--output", required=True, type=picture, metavar="FILE", help="the picture: .png, .svg or .html")
    add("--kind", choices=("ponder", "attention"), help="what to draw (default: by the type of file)")


def _reproduce(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK", help=_TASKS)
    add("--output", required=True, metavar="DIR", help="the folder for the runs' models, cards and results")
    add("--data", metavar="DIR", help="the publisher's archive or its folder, or a data set's name on the Hub")
    add("--preset", metavar="NAME", help="cpu, paper, or a YAML file like theirs (default: cpu)")
    add("--parts", nargs="+", metavar="NAME", help="parts of the task, such as qa1 qa2 (default: the preset's)")
    add("--models", nargs="+", metavar="NAME", help="such as act, fixed or transformer (default: the preset's)")
    add("--seeds", nargs="+", type=natural, metavar="N", help="a run for each (default: the preset's)")
    add("--validation-only", action="store_true", help="leave the test data alone, for trying settings")
    add("--overwrite", action="store_true", help="replace runs that had other settings")


def _convert(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a model's folder or Hub name, or a folder with hparams.json")
    parser.add_argument("--output", required=True, metavar="DIR", help="a new or empty folder for the model")
    parser.add_argument(
        "--halting", choices=("none", "act", "confidence"), help="for ALBERT or a fold, to fine-tune (default: none)"
    )
    add = parser.add_argument_group("folding Llama, Mistral, Qwen2 or T5 (default: the model as it is)").add_argument
    add("--layers-per-step", type=positive, metavar="K", help="make a block of K layers that loops to the same depth")
    add("--fold", metavar="NAME", help="its layers: spread, first, last or average (default: spread)")
    add("--num-prelude-layers", type=int, metavar="N", help="first layers to keep before the loop; not T5 (default: 0)")
    add("--num-coda-layers", type=int, metavar="N", help="last layers to keep after it; not T5 (default: 0)")
    add = parser.add_argument_group("tensor2tensor").add_argument
    add("--target-space-id", type=int, metavar="N", help="the problem's SpaceID (default: as the files tell)")


def _model(parser: ArgumentParser, batches: bool = True) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model's folder, or its name on the Hub")
    add = parser.add_argument_group("generating (default: as the model was saved)").add_argument
    add("--num-beams", type=positive, metavar="N", help="the width of the beam search")
    add("--max-new-tokens", type=positive, metavar="N", help="the longest output")
    add("--num-encoder-steps", type=positive, metavar="N", help="the most steps for an input token")
    add("--num-decoder-steps", type=positive, metavar="N", help="the most steps for an output token")
    add("--halting-threshold", type=threshold, metavar="T", help="lower it for fewer steps")
    add("--device", help="such as cpu or cuda:1 (default: the accelerator, if there is one)")
    if batches:
        add("--batch-size", type=positive, metavar="N", help="inputs at a time (default: 32)")


def _reading(parser: ArgumentParser, pairs: bool = True) -> None:
    add = parser.add_argument_group("reading (default: worked out from the file)").add_argument
    add("--source-column", metavar="NAME", help="the inputs' column, by name or number from 1, or several: 1,3")
    if pairs:
        add("--target-column", metavar="NAME", help="the column of outputs, labels or tags")
        add("--paragraphs", type=boolean, metavar="BOOL", help="whether a causal model's texts run to a blank line")
    add("--header", type=boolean, metavar="BOOL", help="true or false: whether a table has a row of column names")
    add("--delimiter", metavar="CHAR", help="what separates the cells, such as ';', tab, space, ' => ' or none")
    add("--encoding", metavar="NAME", help="such as cp1251 or shift_jis")
    add("--subset", metavar="NAME", help="the subset of a data set")
    add("--split", metavar="NAME", help="the split of a data set (default: train)")
