"""What holds for every model, as checks on a case."""

import itertools
import tempfile
from unittest import mock

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, EncoderDecoderCache, StaticCache

from tests import reference, tiny
from tests.tiny import close
from transformers_ut import UniversalTransformerForCausalLM, UniversalTransformerForSeq2SeqLM


class Case:
    """A model and ragged rows. Without sources it is the decoder alone."""

    def __init__(self, options, sources, targets, seed, given_state=False):
        head = UniversalTransformerForSeq2SeqLM if sources else UniversalTransformerForCausalLM
        self.model = tiny.model(head, **options)
        self.sources = tiny.rows(*sources, seed=seed) if sources else None
        self.targets = tiny.rows(*targets, seed=seed + 1)
        self.act = self.model.config.learns_to_halt
        self.encoder_halts = (
            self.act and bool(sources) and self.model.config.halting not in ("confidence", "stable", "kl", "gate")
        )
        # A first state for each token of the vocabulary, so that every cut of the rows finds its own.
        self.states = (
            torch.randn(tiny.VOCABULARY, 16, generator=torch.Generator().manual_seed(seed)) if given_state else None
        )
        self.usable = any(self.try_weights(seed + attempt) for attempt in range(150))

    def first_state(self, ids):
        return None if self.states is None else self.states[ids]

    def reference(self):
        return [
            reference.run(
                self.model, self.sources and self.sources[row], target, initial_state=self.first_state(target)
            )
            for row, target in enumerate(self.targets)
        ]

    def try_weights(self, seed):
        """Whether tokens halt at three steps or more in each stack, and rounding decides no halt and no ReLU."""
        tiny.scramble(self.model, seed)
        if self.model.config.halting in ("confidence", "stable", "converged", "kl"):  # Random weights never settle.
            self.model.config.halting_threshold = 1
            measures = sorted(measure for row in self.reference() for measure in row.measures)
            middle = len(measures) // 2
            self.model.config.halting_threshold = max(sum(measures[middle : middle + 2]) / 2, 1e-3)
        self.expected = self.reference()
        stacks = list(zip(*(row.steps for row in self.expected), strict=True))[0 if self.encoder_halts else -1 :]
        varied = all(len(torch.cat(steps).unique()) >= 3 for steps in stacks)
        smooth = min(row.kink for row in self.expected) > 1e-5
        decided = not self.act or (varied and min(row.margin for row in self.expected) > 1e-4)
        # Gradients are compared to an absolute 1e-4, which float32 cannot give to large ones.
        return (
            smooth and decided and all(g.abs().max() < 2 for g in tiny.gradients(self.model, self.losses()[0]).values())
        )

    def labels(self):
        return [(row + 3) % tiny.VOCABULARY for row in self.targets] if self.sources else self.targets

    def losses(self):
        """The reference's `loss` and `ponder_loss`."""
        wanted = [row if self.sources else row[1:] for row in self.labels()]
        pairs = list(zip(self.expected, wanted, strict=True))
        ponder_loss = sum(row.cost * len(labels) for row, labels in pairs) / sum(map(len, wanted))
        logits = torch.cat([row.logits[: len(labels)] for row, labels in pairs])
        return F.cross_entropy(logits, torch.cat(wanted)) + self.model.config.ponder_weight * ponder_loss, ponder_loss

    def forward(self, ids, mask, source_side="right", rows=slice(None), **kwargs):
        """The output, and the ponder steps of the real encoder tokens and of all decoder places."""
        kwargs["initial_state"] = self.first_state(ids)
        if not self.sources:
            output = self.model(ids, mask, **kwargs)
            return output, None, output.ponder_steps
        source, source_mask = tiny.pad(self.sources[rows], value=5, side=source_side)
        output = self.model(source, source_mask, ids, mask, **kwargs)
        assert not output.encoder_ponder_steps[source_mask == 0].any()
        return output, output.encoder_ponder_steps[source_mask == 1], output.decoder_ponder_steps


@torch.no_grad()
def cache_is_exact(case, cache=None):
    ids, mask = tiny.pad(case.targets, side="left")
    whole, _, steps = case.forward(ids, mask, use_cache=False)
    length = ids.shape[1]
    # A prompt, a chunk on top of a filled cache, then single tokens.
    for start, end in itertools.pairwise([0, 2, *range(4, length + 1)]):
        part, _, part_steps = case.forward(ids[:, start:end], mask[:, :end], cache=cache, use_cache=True)
        cache = part.cache
        close(part.logits, whole.logits[:, start:end])
        assert torch.equal(part_steps, steps[:, start:end])


@torch.no_grad()
def rows_are_independent(case):
    alone = [case.forward(row[None], None, rows=slice(n, n + 1)) for n, row in enumerate(case.targets)]
    for side in ("left", "right"):
        ids, mask = tiny.pad(case.targets, value=7, side=side)
        together, encoder_steps, steps = case.forward(ids, mask, side)
        close(together.logits[mask == 1], torch.cat([row[0].logits[0] for row in alone]))
        assert torch.equal(steps[mask == 1], torch.cat([row[2][0] for row in alone]))
        assert not steps[mask == 0].any()
        assert not case.sources or torch.equal(encoder_steps, torch.cat([row[1] for row in alone]))


@torch.no_grad()
def future_is_hidden(case):
    ids, mask = tiny.pad(case.targets)
    before, _, steps = case.forward(ids, mask)
    for cut in (1, ids.shape[1] - 1):
        changed = torch.cat((ids[:, :cut], (ids[:, cut:] + 1) % tiny.VOCABULARY), dim=1)
        after, _, steps_after = case.forward(changed, mask)
        close(after.logits[:, :cut], before.logits[:, :cut])
        assert torch.equal(steps_after[:, :cut], steps[:, :cut])
        assert not torch.allclose(after.logits[:, cut:], before.logits[:, cut:])


def size_is_independent_of_steps(case):
    config = case.model.config
    deeper = {"num_encoder_steps": config.num_encoder_steps + 7, "num_decoder_steps": config.num_decoder_steps + 7}
    with torch.device("meta"):
        other = type(case.model)(type(config)(**{**config.to_dict(), **deeper}))
    table = 7 * config.hidden_size * (2 if case.sources else 1) if config.step_embedding == "learned" else 0
    assert other.num_parameters() == case.model.num_parameters() + table


def equals_the_plain_loop(case):
    ids, mask = tiny.pad(case.targets)
    output, encoder_steps, steps = case.forward(
        ids, mask, labels=tiny.pad(case.labels(), -100)[0], output_final_state=True
    )

    close(output.logits[mask == 1], torch.cat([row.logits for row in case.expected]))
    if case.model.config.halting not in ("basic", "accumulated"):  # Their states go on until the row has halted.
        close(output.final_state[mask == 1][:, :16], torch.cat([row.final_state for row in case.expected]))
    assert torch.equal(steps[mask == 1], torch.cat([row.steps[-1] for row in case.expected]))
    assert not case.sources or torch.equal(encoder_steps, torch.cat([row.steps[0] for row in case.expected]))
    if case.act:
        assert len(steps[mask == 1].unique()) >= 3
        assert not case.encoder_halts or len(encoder_steps.unique()) >= 3

    loss, ponder_loss = case.losses()
    close(output.ponder_loss, ponder_loss)
    close(output.loss, loss)
    close(tiny.gradients(case.model, output.loss), tiny.gradients(case.model, loss))


@torch.no_grad()
def survives_saving(case):
    ids, mask = tiny.pad(case.targets)
    before, encoder_steps, steps = case.forward(ids, mask)
    with tempfile.TemporaryDirectory() as folder:
        case.model.save_pretrained(folder)
        case.model = (AutoModelForSeq2SeqLM if case.sources else AutoModelForCausalLM).from_pretrained(folder)
        after, encoder_steps_after, steps_after = case.forward(ids, mask)
    close(after.logits, before.logits)
    assert torch.equal(steps_after, steps)
    assert not case.sources or torch.equal(encoder_steps_after, encoder_steps)


def every_weight_is_drawn_and_learns(case):
    """Loading draws the weights that a checkpoint lacks, and DDP waits for a gradient of each."""
    with torch.device("meta"), tiny.quietly():
        model = type(case.model)(case.model.config)
    model.to_empty(device="cpu").tie_weights()
    for weight in model.parameters():
        weight.data.fill_(torch.nan)
        weight._is_hf_initialized = False
    for module in model.modules():
        module._is_hf_initialized = False
    model.initialize_weights()
    assert [name for name, weight in model.named_parameters() if weight.isnan().any()] == []
    model.config.halting_threshold = 1e-6  # All tokens halt together, if the rule lets them.
    row = case.targets[0][None, :5]
    model.train()(row, labels=row).loss.backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


INVARIANTS = [
    cache_is_exact,
    rows_are_independent,
    future_is_hidden,
    size_is_independent_of_steps,
    equals_the_plain_loop,
    survives_saving,
    every_weight_is_drawn_and_learns,
]


def dense_layout():
    """The layout of accelerators and graphs, on the CPU."""
    return mock.patch("transformers_ut.model.packing.packing_pays", lambda states: False)


def the_dense_layout_is_the_same(case):
    with dense_layout():
        equals_the_plain_loop(case)
        cache_is_exact(case)


def static_cache_is_exact(case):
    caches = [StaticCache(case.model.config, max_cache_len=max(map(len, case.targets)) + 3) for _ in range(2)]
    cache_is_exact(case, EncoderDecoderCache(*caches) if case.sources else caches[0])


def packed(rows):
    return torch.cat(rows)[None], torch.cat([torch.arange(len(row)) for row in rows])[None]


@torch.no_grad()
def documents_are_independent(case):
    ids, positions = packed(case.targets)
    if case.sources:
        source, source_positions = packed(case.sources)
        output = case.model(
            source,
            decoder_input_ids=ids,
            position_ids=source_positions,
            decoder_position_ids=positions,
            initial_state=case.first_state(ids),
        )
        steps = [output.encoder_ponder_steps, output.decoder_ponder_steps]
    else:
        output = case.model(ids, position_ids=positions, initial_state=case.first_state(ids))
        steps = [output.ponder_steps]
    close(output.logits[0], torch.cat([row.logits for row in case.expected]))
    for stack, taken in enumerate(steps):
        assert torch.equal(taken[0], torch.cat([row.steps[stack] for row in case.expected]))


@torch.no_grad()
def each_step_is_a_lower_cap(case):
    ids, mask = tiny.pad(case.targets)
    output, _, _ = case.forward(ids, mask, output_steps=True)
    assert len(output.step_logits) == case.model.config.num_decoder_steps
    for cap, logits in enumerate(output.step_logits, 1):
        close(logits, case.forward(ids, mask, num_decoder_steps=cap)[0].logits)


@torch.no_grad()
def padding_inside_a_row_changes_nothing(case):
    rows = [torch.cat((row[:2], torch.zeros(2, dtype=torch.long), row[2:])) for row in case.targets]
    ids, _ = tiny.pad(rows)
    output, _, _ = case.forward(ids, (ids != 0).long())
    close(output.logits[ids != 0], torch.cat([row.logits for row in case.expected]))


FURTHER = [
    padding_inside_a_row_changes_nothing,
    the_dense_layout_is_the_same,
    static_cache_is_exact,
    documents_are_independent,
    each_step_is_a_lower_cap,
]
