"""Scores and times a model's thresholds beside fixed depths, and saves the quickest setting that is good enough."""

import copy
import json
import logging
import math
import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from os import PathLike
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np
from datasets import Dataset
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from .. import UniversalTransformerConfig, publishing
from ..card import CARD
from ..configuration_universal_transformer import CALL_SETTINGS, PARTS
from ..errors import UsageError, count
from ..integrations.model_card import code_span
from ..integrations.remote_code import PART_FILES, part_code
from ..model.parts.registry import is_built_in
from .batches import by_length
from .budget import TIE, Budget
from .evaluation import THRESHOLDS, Result, call_setting, distinct_thresholds, new_head, score, spread
from .heads import Head, head_of
from .loading import head_in, open_to_run
from .settings import check_parts, split_config

Settings = dict[str, Any]  # config fields
_EARLIER = "calibrated_from"  # in the config: the values that calibration has replaced
_CAPS = ("num_encoder_steps", "num_decoder_steps")
_TIMED_ROWS, _TIMED_TOKENS = 128, 32
_LEAST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 20, 30

logger = logging.getLogger(__name__)


def calibrate(
    folder: str | PathLike[str],
    rows: Dataset,
    max_drop: float,
    *,
    metric: str | None = None,
    baseline: float | None = None,
    least_threshold: float = 0.0,
    batch_size: int = 32,
    device: Any = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> list[Result]:
    """Save in a model's folder the quickest setting whose score on `rows` is within `max_drop` of the best.

    Args:
        max_drop: In the metric's own units.
        metric: One of the scores that `evaluate` gives. By default it is the merit by which `train` keeps its best
            checkpoint: the first score, plus chrF / 100 for a text-to-text model.
        baseline: The score to count the drop from, such as another model's, in place of the best setting's.
        least_threshold: With a `baseline`, the lowest threshold to try.
        options: Config fields, such as `halting="kl"`, which are saved too; or keywords for `generate`, which are not.

    Returns:
        What `compare_settings` does, with each setting's `merit`, and `chosen` true in one result. Settings that a
        sample shows to be far outside the budget are left out.

    Raises:
        ValueError: There are too few rows to show a drop of `max_drop`, or no setting is within it of the `baseline`.
            Nothing is changed then.
    """
    if not 0 < max_drop < math.inf:
        raise UsageError(f"`max_drop` must be a number above 0, got {max_drop}.")
    if least_threshold and baseline is None:
        raise UsageError("`least_threshold` has no effect without a `baseline`.")
    if not (folder := Path(folder).expanduser()).is_dir():
        raise UsageError(f"{folder} is no folder. Calibration changes a model's files, so download it first.")
    if metric not in (None, *(head := head_in(folder)).scores):
        raise UsageError(f"`metric` must be one of {', '.join(head.scores)}, got {metric!r}.")
    calls = {name: options.pop(name) for name in list(options) if hasattr(GenerationConfig(), name)}
    options, arguments = split_config(options)
    if unused := [*arguments, *options.keys() & head.unused]:
        raise UsageError(f"`{unused[0]}` does not apply to calibrating a {head.title}.")

    with publishing.claim(folder):
        saved, held = _read(folder / CONFIG_NAME), _held_for_generate(folder)
        trained = _changed({name: saved[name] for name in saved if name != _EARLIER} | saved.get(_EARLIER, {}), held)
        rule = options.pop("halting", None)
        start = _changed(trained, options)
        changes = {name: value for name, value in start.items() if value != saved.get(name)}
        model, tokenizer = open_to_run(folder, changes, device, trust_remote_code)
        asked = copy.copy(model.config)  # loading drops what has no effect under the trained rule
        asked.update(options | {"halting": rule or model.config.halting})
        asked.check_fields()
        check_parts(asked, options)
        other = with_rule(model, asked.halting, **options)
        calls |= {name: getattr(asked, name) for name in (*head.depths(), "halting_threshold")}

        budget = Budget(max_drop, metric, head.merit, baseline, least_threshold)
        sweep = _Sweep(model, other, tokenizer, rows, {"batch_size": batch_size} | calls, bisects=baseline is not None)
        results = sweep.within(budget)
        chosen, best = next(result for result in results if result["chosen"]), max(map(budget.worth, results))
        setting = {name: chosen[name] for name in ("halting", *CALL_SETTINGS) if chosen.get(name) is not None}
        rival = f"the best setting's {abs(best):.4g}" if baseline is None else f"the baseline {baseline:.4g}"
        note = (
            f"Calibrated to {code_span(json.dumps(setting))}, where {metric or 'the score'} was "
            f"{abs(budget.worth(chosen)):.4g} on {count(len(rows), 'row')}, and {rival}."
        )
        publishing.rewrite(folder, _files(folder, trained, _changed(start, setting), note))
    logger.info(note.replace("`", ""))
    return results


def compare_settings(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Dataset,
    *,
    halting: str | None = None,
    **options: Any,
) -> list[Result]:
    """Score and time thresholds and lower caps of the model's rule, or of the `halting` given, beside fixed depths.

    Returns:
        For each setting: `halting`, `halting_threshold` and the caps; what `evaluate` gives, whose keywords `options`
        are; and `ms_per_row`, the model's time, with its `ms_noise`.
    """
    sweep = _Sweep(model, with_rule(model, halting or model.config.halting), tokenizer, rows, options)
    results = sweep.scores(sweep.settings)
    return [
        result | times for result, times in zip(results, time_heads(sweep.heads(sweep.settings), rows), strict=True)
    ]


class _Sweep:
    """The settings that are worth trying on a model, and on the `other` one, which has the rule to sweep."""

    def __init__(
        self,
        model: PreTrainedModel,
        other: PreTrainedModel,
        tokenizer: Any,
        rows: Dataset,
        options: dict[str, Any],
        bisects: bool = False,
    ) -> None:
        head_of(model).check(rows)
        own, halting = model.config.halting, other.config.halting
        start = {name: call_setting(model, name, options) for name in ("halting_threshold", *head_of(model).depths())}
        self.tokenizer, self.rows = tokenizer, rows
        self.options = {name: value for name, value in options.items() if name not in start}
        self.options |= _length_limit(model, tokenizer, rows, options)
        self.models = {own: model, halting: other}
        self.models["none"] = self.models.get("none") or with_rule(model, "none")
        self.settings: list[Settings] = []
        cuts = _depths(model.config, start)
        for rule, each in self.models.items():
            threshold = start["halting_threshold"] if each.config.learns_to_halt else None
            setting = {"halting": rule} | start | {"halting_threshold": threshold}
            if each.config.part("halting").sets_depth:
                setting["num_encoder_steps"] = None
            if rule == own:
                self.trained = setting
            if rule == "none":
                self.settings += [setting | caps for caps in cuts]
            elif rule == halting and threshold and not bisects:
                thresholds = distinct_thresholds(each, tokenizer, rows, **self.options, **_keywords(setting))
                self.settings += [setting | {"halting_threshold": threshold} for threshold in thresholds]
                # A lower cap also stops the last few tokens of a batch. And under ACT it keeps the weighted mean of
                # the steps, which the model was trained on, and so may score well above the same fixed depth.
                lower = [setting | caps for caps in cuts if max(caps.values()) > 1]
                self.settings += [cut for cut in lower if cut != setting]
            else:  # the budget counts from the model as it was trained, too
                self.settings.append(setting)
        tried = "thresholds and depths, by bisection" if bisects else count(len(self.settings), "setting")
        logger.info(f"Scoring and timing {tried}.")

    def heads(self, settings: list[Settings]) -> list[Head]:
        return [
            new_head(self.models[each["halting"]], self.tokenizer, **self.options, **_keywords(each))
            for each in settings
        ]

    def scores(self, settings: list[Settings]) -> list[Result]:
        return [each | scores for each, scores in zip(settings, score(self.heads(settings), self.rows), strict=True)]

    def within(self, budget: Budget) -> list[Result]:
        """The results of the settings that are near the budget, with the choice among them."""
        if budget.baseline is None:
            hopeful = budget.hopeful(self.heads(self.settings), self.settings.index(self.trained), self.rows)
            results = self.scores(settings := [self.settings[at] for at in hopeful])
        else:
            settings, results = self._cheapest(budget)
        for result, times in zip(
            results, time_heads(self.heads(settings), self.rows, budget.allows(results)), strict=True
        ):
            result |= {"merit": budget.merit(result), **times}
        chosen, best = (results.index(each) for each in (budget.choose(results), max(results, key=budget.worth)))
        rivals = {best, settings.index(self.trained)} - {chosen} if budget.baseline is None else set()
        own, *others = self.heads([settings[at] for at in (chosen, *rivals)])
        budget.check(results[best], own, others, self.rows)
        return [result | {"chosen": at == chosen} for at, result in enumerate(results)]

    def _cheapest(self, budget: Budget) -> tuple[list[Settings], list[Result]]:
        """With no best score to find, bisection gives the lowest threshold and the least fixed depth that will do."""
        fixed = [each for each in self.settings if each["halting"] == "none"]
        highest = [each for each in self.settings if each["halting_threshold"]][-1:]
        adaptive = [
            each | {"halting_threshold": x} for each in highest for x in THRESHOLDS if x >= budget.least_threshold
        ]

        def first_to_hold(ladder: list[Settings]) -> tuple[Settings, Result]:
            scored = cache(lambda at: self.scores([ladder[at]])[0])
            first = bisect_left(range(len(ladder) - 1), True, key=lambda at: budget.holds(scored(at)))
            return ladder[first], scored(first)

        found = [first_to_hold(ladder) for ladder in (adaptive, fixed) if ladder]
        return [setting for setting, _ in found], [result for _, result in found]


def _length_limit(model: PreTrainedModel, tokenizer: Any, rows: Dataset, options: dict[str, Any]) -> Settings:
    """With too few steps a model never ends its outputs. If nothing else stops those, the targets' length does."""
    if not model.config.is_encoder_decoder or any(
        options.get(name) or getattr(model.generation_config, name) for name in ("max_new_tokens", "max_length")
    ):
        return {}
    return {"max_new_tokens": 3 * max(map(len, tokenizer(rows["target"][:], verbose=False).input_ids)) // 2 + 8}


def _keywords(setting: Settings) -> Settings:
    return {name: value for name, value in setting.items() if name != "halting" and value is not None}


def with_rule(model: PreTrainedModel, rule: str, **fields: Any) -> PreTrainedModel:
    """A model that shares these weights. Under "none" it does no work for halting, as the saved one would not."""
    if rule == model.config.halting:
        return model
    config = UniversalTransformerConfig.from_dict(model.config.to_dict(), halting=rule, **fields)
    config.check_fields()
    weights = model.state_dict()
    needed = config.part("halting")(config).state_dict()
    of_rule = {key: key.partition("recurrence.halting.")[2] for key in weights}
    if needed.keys() - of_rule.values():
        raise UsageError(f"`halting={rule}` needs weights that this model was not trained with.")
    weights = {key: weights[key] for key, name in of_rule.items() if not name or name in needed}
    other = type(model).from_pretrained(
        None, config=config, state_dict=weights, dtype=model.dtype, device_map=model.device
    )
    if model.can_generate():
        other.generation_config = copy.copy(model.generation_config)
        vars(other.generation_config).pop("halting_threshold", None)
    return other


def _depths(config: UniversalTransformerConfig, start: Settings) -> list[Settings]:
    """Depths that grow by about a quarter, up to the cap. A decoder is also cut alone, since it takes most time."""
    caps = {name: start[name] for name in _CAPS if name in start}
    top, last, depths = max(caps.values()), list(caps)[-1], [1]
    while depths[-1] < top:
        depths.append(min(max(depths[-1] + 1, round(depths[-1] * 1.25)), top))
    if config.step_embedding == "learned":  # see `_changed`
        cuts = [{name: cap - top + depth for name, cap in caps.items()} for depth in depths]
        return [cut for cut in cuts if min(cut.values()) > 0]
    together = [{name: min(cap, depth) for name, cap in caps.items()} for depth in depths]
    alone = [caps | {last: cut[last]} for cut in together]
    return together + [cut for cut in alone if cut not in together]


def time_heads(heads: list[Head], rows: Dataset, allowed: list[bool] | None = None) -> list[Result]:
    """The settings take turns on the same batches, so that a slow spell of the machine meets them all.

    A batch counts with its quickest round, which leaves out warming up. Its second quickest shows the noise, and
    rounds are added while that is large. Those that are not `allowed` are only shown, and get one round.
    """
    first = heads[0]
    inputs = list(filter(None, first.read(spread(rows, 1024)[first.columns[0]][:])))
    if first.model.config.is_decoder:  # it is timed writing, and every setting must write as much
        length = max(min(_TIMED_TOKENS, first.tokenizer.model_max_length // 2), 1)
        inputs = [row | {"input_ids": row["input_ids"][:length]} for row in inputs]
        for head in heads:
            head.options |= {"min_new_tokens": length, "max_new_tokens": length}
    batches = list(by_length([len(row["input_ids"]) for row in inputs], first.batch_size))
    stride = max(len(batches) // max(_TIMED_ROWS // first.batch_size, 2), 1)
    batches = batches[stride // 2 :: stride]

    rounds, order = [], np.random.default_rng(0)
    racing = np.flatnonzero(allowed or [True] * len(heads))
    for done in tqdm(range(_MOST_ROUNDS), "Timing", leave=False, disable=None):
        rounds.append(seconds := np.full((len(batches), len(heads)), np.nan))
        for number, batch in enumerate(batches):
            for at in order.permutation(len(heads) if done == 0 else racing):
                start = perf_counter()
                heads[at].run([inputs[row] for row in batch])  # its outputs are lists, so the device has finished
                seconds[number, at] = perf_counter() - start
        if len(rounds) >= _LEAST_ROUNDS:
            quickest, second = np.sort(rounds, 0)[:2].sum(1) * 1000 / max(sum(map(len, batches)), 1)
            if (second <= TIE * quickest)[racing].all() or np.nansum(rounds) > _ENOUGH_SECONDS:
                break
    noise = [None if math.isnan(gap) else gap for gap in (second - quickest).tolist()]
    return [{"ms_per_row": time, "ms_noise": gap} for time, gap in zip(quickest.tolist(), noise, strict=True)]


def _changed(config: Settings, changes: Settings) -> Settings:
    """A learned step table has a row for each step and extra step, so the steps that a cap loses become extra ones."""
    if config.get("step_embedding") != "learned" or not changes.keys() & _CAPS:
        return config | changes
    caps = _CAPS if config["is_encoder_decoder"] else _CAPS[1:] if config["is_decoder"] else _CAPS[:1]
    cut, *others = {config[name] - changes.get(name, config[name]) for name in caps}
    if others or (extra := config.get("max_extra_steps", 0) + cut) < 0:
        raise UsageError("With a learned step table, caps must fit the table, and both stacks' must change by as much.")
    return config | changes | {"max_extra_steps": extra}


def _held_for_generate(folder: Path) -> Settings:
    """The call settings in the generation config, where they would overrule the model's."""
    held = GenerationConfig.from_pretrained(folder) if (folder / GENERATION_CONFIG_NAME).exists() else None
    return {name: value for name in CALL_SETTINGS if (value := getattr(held, name, None)) is not None}


def _files(folder: Path, trained: Settings, new: Settings, note: str) -> Iterator[tuple[str, str]]:
    """What to write, in an order that leaves the model generating as before until the last config takes its place."""
    if held := _held_for_generate(folder):
        generation = _read(folder / GENERATION_CONFIG_NAME)
        yield CONFIG_NAME, _json(_changed(_read(folder / CONFIG_NAME), held))
        yield GENERATION_CONFIG_NAME, _json({name: generation[name] for name in generation if name not in held})
    earlier, rule, file = UniversalTransformerConfig.from_dict(trained), new["halting"], PART_FILES["halting"]
    # A user's rule travels with the model, unless its file's name is taken by the trained rule or by the user.
    free = is_built_in(earlier.part("halting")) and (
        file in publishing.model_files(folder) or not (folder / file).exists()
    )
    if free and (code := part_code("halting", rule, PARTS["halting"][rule])):
        yield file, code
    replaced = {
        name: getattr(earlier, name) for name in new if new[name] != trained.get(name) and hasattr(earlier, name)
    }
    yield CONFIG_NAME, _json(new | ({_EARLIER: replaced} if replaced else {}))
    if publishing.card_files(folder):
        card = re.sub(r"\nCalibrated to .*\n", "", (folder / CARD).read_text(encoding="utf-8"))
        above, heading, below = card.partition("\n## Results\n")
        yield CARD, f"{above}{heading}\n{note} This card's other scores are from before that.\n{below}"


def _read(path: Path) -> Settings:
    return json.loads(path.read_bytes())


def _json(settings: Settings) -> str:
    return json.dumps(settings, indent=2) + "\n"
