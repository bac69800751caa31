"""What each command does. Each imports libraries as late as it can, so that a mistake is told at once."""

import copy
import glob
import io
import json
import os
import re
import sys
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import DataError, UsageError, listed
from .messages import logger
from .tables import result_table, score_table, sweep_table
from .values import import_file, text

_READING: tuple[str, ...] = ("source_column", "target_column", "paragraphs", "problem_type")
_READING += ("header", "delimiter", "encoding", "subset", "split", "running_text", "streaming")
_TRAINING = ("start_from", "tokenizer", "max_source_length", "max_target_length", "ponder_warmup_steps")
_SAMPLING = ("temperature", "top_k", "top_p")
_GENERATING = ("num_beams", "max_new_tokens", "num_encoder_steps", "num_decoder_steps", "halting_threshold")
KINDS_OF_DATA = dict(seq2seq="pairs", classifier="labelled", tagger="tagged", symbols="symbols", causal="texts")
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")


def train(args: Namespace) -> None:
    head = args.head or (_head_to_tune(args.start_from) if args.start_from else "seq2seq")
    reading = _given(args, *_READING) | _grid(head, args.settings, args.start_from)
    rows, validation = _read(head, args.train, reading), None
    if args.validation or args.validation_split:
        reading["split"] = args.validation_split
        if args.validation and _are_files(args.validation):
            reading["subset"] = None
            reading.pop("streaming", None)
        elif not args.validation_split:
            reading["split"] = "validation"
        if head == "classifier":  # a few rows may not show what their labels are
            from ..data.labels import problem_type

            reading["problem_type"] = problem_type(rows)
        validation = _read(head, args.validation or args.train, reading)
    settings = _settings(args, "pairs", "callbacks", "curves")

    _hide_loading_bars()
    from ..training import train

    with _resumable():
        options = _given(args, *_TRAINING, "overwrite", "untied", "packing", "trust_remote_code")
        results = train(rows, args.output, validation=validation, curves=True, **options, **settings)
    if results:
        _write(score_table(results))


def generate(args: Namespace) -> None:
    if args.texts and args.input:
        raise UsageError("Give texts or --input, not both.")
    if args.pairs and args.input not in (None, "-"):
        raise UsageError("--pairs applies to typed texts. For a file, give two columns to --source-column.")
    groups: Iterable[Iterable[Any]] | None = None
    if (inputs := _inputs(args, "--input")) is not None:
        groups = [inputs]
    model, tokenizer = _load(args)
    if groups is None:
        from ..data.text import lines_of

        typed = _typed(args, tokenizer, args.texts or map(text, lines_of(sys.stdin.buffer, "standard input")))
        # Someone who types wants each answer at once.
        groups = ([each] for each in typed) if not args.texts and sys.stdin.isatty() else [typed]
    sampling = _given(args, *_SAMPLING)
    samples = sampling or (model.can_generate() and model.generation_config.do_sample)
    if args.seed is not None and not samples:
        raise UsageError("--seed applies to sampling. Set --temperature, --top-k or --top-p.")
    import torch

    from ..inference.evaluation import generate, records, stream

    options = _given(args, "batch_size", "tries", *_GENERATING) | sampling | ({"do_sample": True} if sampling else {})
    options |= {"chat": True} if args.chat else {}
    if samples:
        torch.seed() if args.seed is None else torch.manual_seed(args.seed)
    for texts in groups:
        if args.json:
            _write(json.dumps(record, ensure_ascii=False) for record in records(model, tokenizer, texts, **options))
        elif args.chat and sys.stdout.isatty():
            for message in texts:
                stream(model, tokenizer, message, partial(print, end="", flush=True), **options)
                print()
        else:
            _write(_LINE_BREAK.sub(r"\\n", output) for output in generate(model, tokenizer, texts, **options))


def _inputs(args: Namespace, flag: str) -> Any:
    """The inputs in the file that this flag gives, if it gives one."""
    reading = _given(args, *_READING)
    if args.input in (None, "-"):
        if reading:
            raise UsageError(f"`{next(iter(reading))}` applies to a file. Give one with {flag}.")
        return None
    from ..data import read_inputs

    like: Any = KINDS_OF_DATA[head := _head_in(args.model).name]
    inputs, report = read_inputs(args.input, like=like, **reading, **_grid(head, args.settings, args.model))
    logger.info(report)
    return inputs[inputs.column_names[0]]


def _typed(args: Namespace, tokenizer: Any, texts: Iterable[str]) -> Iterable[Any]:
    """Texts as a reader would give them: trimmed, unless a space is a puzzle's cell."""
    from ..data.pairs import split_pair

    head = _head_in(args.model)
    if args.pairs and head.name != "classifier":
        raise UsageError(f"--pairs does not apply to a {head.title}.")
    if head.name != "symbols" or " " not in tokenizer.get_vocab():
        texts = map(split_pair if args.pairs else str.strip, texts)  # type: ignore[arg-type]
    if grid := _grid(head.name, args.settings, args.model):
        from ..data.boards import typed_boards

        return typed_boards(texts, lambda text: len(tokenizer.tokenize(text)), **grid)
    return texts


def evaluate(args: Namespace) -> None:
    sweeps_threshold = not args.sweep_steps and (args.sweep is not None or args.plot)
    if args.sweep_steps and args.sweep is not None:
        raise UsageError("Give --sweep or --sweep-steps, not both.")
    if sweeps_threshold and args.halting_threshold:
        raise UsageError("A sweep sets the threshold itself. Leave out --halting-threshold.")
    if args.plot_metric and not args.plot:
        raise UsageError("--plot-metric applies to a picture. Give its file with --plot.")
    head = _head_in(args.model)
    if args.plot_metric not in (None, *head.scores):
        raise UsageError(f"--plot-metric must be one of {', '.join(head.scores)}, got {args.plot_metric!r}.")
    rows = _rows_to_score(args, head, "test")
    model, tokenizer = _load(args)
    from ..inference.calibration import compare_settings
    from ..inference.evaluation import evaluate, sweep_steps, sweep_threshold

    options = _given(args, "batch_size", "tries", *_GENERATING)
    if args.sweep_steps:
        sweep = sweep_steps(model, tokenizer, rows, args.sweep_steps, **options)
    elif args.sweep:
        sweep = sweep_threshold(model, tokenizer, rows, args.sweep, **options)
    elif sweeps_threshold:
        sweep = compare_settings(model, tokenizer, rows, **options)
    else:
        results = evaluate(model, tokenizer, rows, **options)
        _write([json.dumps(results)] if args.json else score_table(results))
        return
    _show(args, sweep, [name for name in head.scores if name in sweep[0]], args.plot_metric)


def calibrate(args: Namespace) -> None:
    rows = _rows_to_score(args, head := _head_in(args.model), "validation")
    _hide_loading_bars()
    from ..inference.calibration import calibrate

    options = _given(args, "metric", "batch_size", "device", "trust_remote_code", *_GENERATING)
    sweep = calibrate(args.model, rows, args.max_drop, **options, **args.settings)
    first = args.metric or next(name for name in head.scores if name in sweep[0])
    mixed = not args.metric and any(abs(each["merit"]) != abs(each[first]) for each in sweep)
    _show(args, sweep, [first, "merit"] if mixed else [first], "merit" if mixed else None)


def distill(args: Namespace) -> None:
    _hide_loading_bars()
    from ..training.distillation import distill, head_to_distill

    head, labels = head_to_distill(args.source)
    rows = _read_to_distill(args, args.data, head, labels)
    validation = args.validation and _read_to_distill(args, args.validation, head, labels)
    with _resumable():
        options = _given(args, "max_drop", "overwrite") | _settings(args, "rows")
        results = distill(args.source, rows, args.output, validation=validation, **options)
    if results:
        _write(score_table(results))


def _read_to_distill(args: Namespace, file: str, head: Any, labels: list[str]) -> Any:
    """The file's texts, with its labels if they are the model's. In plain text, what follows a comma is no label."""
    from .. import data
    from ..training.distillation import labels_in

    kind, reading = KINDS_OF_DATA[head.name], _given(args, *_READING)
    if "target_column" in reading:
        return _read(head.name, [file], reading)
    with suppress(DataError):
        rows, report = getattr(data, f"read_{kind}")(file, **reading)
        # One label alone is a placeholder, and a text without one teaches as much as any.
        is_whole = f"no {head.columns[1]}" not in report.skipped
        if is_whole and len(found := labels_in(rows, head)) > 1 and found <= {*labels}:
            logger.info(f"{file}: {report}")
            return rows
    rows, report = data.read_inputs(file, like=kind, **reading)  # type: ignore[arg-type]
    logger.info(f"{file}: {report}\nTook only the texts, as they are not all labelled with {listed(labels)}.")
    return rows


def _rows_to_score(args: Namespace, head: Any, split: str) -> Any:
    defaults = {} if _are_files(args.data) else {"split": split}
    defaults |= {"problem_type": head.problem_type} if head.name == "classifier" else {}
    return _read(head.name, args.data, defaults | _grid(head.name, args.settings, args.model) | _given(args, *_READING))


def _show(args: Namespace, sweep: list[dict[str, Any]], scores: list[str], drawn: str | None = None) -> None:
    _write([json.dumps(sweep)] if args.json else sweep_table(sweep, scores))
    if args.plot:
        from ..plots import plot_tradeoff

        plot_tradeoff(sweep, metric=drawn or scores[0]).save(args.plot)
        logger.info(f"Saved {args.plot}.")


def preview(args: Namespace) -> None:
    rows = _read(args.head or "seq2seq", args.data, _given(args, *_READING))
    _write(json.dumps(row, ensure_ascii=False) for row in rows)


def plot(args: Namespace) -> None:
    if not args.text.strip():
        raise UsageError("The text is empty.")
    model, tokenizer = _load(args)
    from ..plots import plot_thinking

    shown = next(iter(_typed(args, tokenizer, [args.text])), "")
    plot_thinking(model, tokenizer, shown, **_given(args, "kind", "solution", *_GENERATING)).save(args.output)
    logger.info(f"Saved {args.output}.")


def reproduce(args: Namespace) -> None:
    _hide_loading_bars()
    from ..tasks import reproduce

    options = _given(args, "data", "preset", "parts", "models", "seeds", "validation_only", "overwrite")
    with _resumable():
        results = reproduce(args.task, args.output, **options, **_settings(args, "task"))
    _write(result_table(results))


def convert(args: Namespace) -> None:
    _hide_loading_bars()
    from ..convert import convert

    folding = ("layers_per_step", "num_prelude_layers", "num_coda_layers", "fold")
    convert(args.source, args.output, **_given(args, *folding, "halting", "target_space_id"))


def export(args: Namespace) -> None:
    if args.input and not args.int8:
        raise UsageError("--data serves only to judge --int8.")
    if args.input == "-":
        raise UsageError("--data takes a file.")
    texts = _inputs(args, "--data")
    _hide_loading_bars()
    from ..export import export
    from ..inference.settings import split_config

    config = split_config(args.settings)[0] | _given(args, *_GENERATING)
    export(args.model, args.output, int8=args.int8, texts=texts, trust_remote_code=args.trust_remote_code, **config)


def serve(args: Namespace) -> None:
    from ..serving.server import serve

    load, settings = partial(_load_in_any_process, args, os.getpid()), _given(args, *_GENERATING)
    with redirect_stdout(sys.stderr):  # The server prints its logs.
        serve(args.model, load, args.host, args.port, args.cache_tokens, args.max_model_len, **settings)


def _load_in_any_process(args: Namespace, parsed_in: int) -> tuple[Any, Any]:
    for file in args.imports if os.getpid() != parsed_in else ():
        import_file(file)
    return _load(args)


def _settings(args: Namespace, *taken: str) -> dict[str, Any]:
    """The further flags. None may have the name of one of the function's own arguments."""
    if clash := args.settings.keys() & taken:
        raise UsageError(f"There is no flag --{clash.pop().replace('_', '-')}.")
    return args.settings


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        with redirect_stdout(sys.stderr):  # Trainer prints its logs
            yield
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Run the same command again to resume.") from None


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    """The flags that were set. The library has the defaults of the others."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _are_files(names: list[str]) -> bool:
    """And not a data set, which has splits."""
    path = Path(names[0]).expanduser()
    return path.is_file() if path.exists() else glob.has_magic(names[0])


def _read(head: str, files: list[str], options: dict[str, Any]) -> Any:
    if len(files) > 2 and head != "causal":
        raise UsageError(f"Got {len(files)} files. Give one with both sides, or one of sources and one of targets.")
    applies = dict.fromkeys(("paragraphs", "running_text", "streaming"), head == "causal")
    applies |= {"target_column": head != "causal", "problem_type": head == "classifier"}
    if unused := [name for name in options if not applies.get(name, True)]:
        raise UsageError(f"`{unused[0]}` does not apply to --head {head}.")
    import transformers_ut.data as data  # `from .. import data` would load the whole package

    rows, report = getattr(data, f"read_{KINDS_OF_DATA[head]}")(*files, **options)
    logger.info(f"{' and '.join(files) if len(files) < 3 else f'{len(files):,} files'}: {report}")
    return rows


def _grid(head: str, settings: dict[str, Any], model: str | None) -> dict[str, Any]:
    """The shape that rows of symbols must fill. The reader is told, as it can name the line of one that does not."""
    if head != "symbols":
        return {}
    from ..convert import ENCODER_TYPES
    from ..inference.heads.symbols import grid_of
    from ..inference.loading import saved_config
    from ..inference.settings import convert

    saved = saved_config(model, ENCODER_TYPES) if model else {}
    shape = settings.get("grid_shape", grid_of(saved))
    return {} if shape is None else {"grid_shape": convert("grid_shape", shape, list)}


def _head_in(model: str) -> Any:
    from ..inference.loading import head_in

    return head_in(model)


def _head_to_tune(model: str) -> str:
    from ..convert import ENCODER_TYPES
    from ..inference.loading import head_in

    return head_in(model, ENCODER_TYPES).name


def _load(args: Namespace) -> tuple[Any, Any]:
    _hide_loading_bars()
    from ..inference.loading import open_to_run
    from ..inference.settings import check_parts, split_config

    config = split_config(args.settings)[0]
    options = _given(args, "device", "trust_remote_code")
    model, tokenizer = open_to_run(args.model, config, **options)
    asked = copy.copy(model.config)  # loading drops what has no effect
    asked.update(config := config | _given(args, "halting_threshold"))
    check_parts(asked, config)
    if cut := getattr(args, "max_source_length", None):
        if not (head := _head_in(args.model)).lengths:
            raise UsageError(f"--max-source-length does not apply to a {head.title}, whose rows are never cut.")
        tokenizer.model_max_length = cut
    return model, tokenizer


def _hide_loading_bars() -> None:
    """Loading and saving take a moment, and their bars would bury a one-line error."""
    import datasets
    from transformers.utils import logging

    logging.disable_progress_bar()
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()


def _write(lines: Iterable[str]) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # on Windows, a pipe would get the local code page
    for line in lines:
        print(line)
