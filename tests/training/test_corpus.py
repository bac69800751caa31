"""A causal model learns from packed rows what it would from separate ones, and a stream resumes at its next row."""

import json
import random
from collections import Counter

import pytest
import torch
from datasets import Dataset
from torch.nn.modules.module import register_module_forward_hook

from transformers_ut import UniversalTransformerForCausalLM
from transformers_ut.data import read_texts, train_tokenizer
from transformers_ut.training import corpus, load_model, train

from .conftest import pairs
from .test_trainer import At, Killed, kill, weights

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 8, "num_decoder_steps": 2, "disable_tqdm": True, "eval_strategy": "no"}
ONE_UPDATE = SMALL | {"max_steps": 1, "dropout": 0, "optim": "sgd", "warmup_steps": 0, "learning_rate": 1}
ONE_UPDATE |= {"per_device_train_batch_size": 99, "ponder_weight": 0.5}


def lines(number, start=0):
    draw = random.Random(start)
    return [f"{at} {'ab' * draw.randint(0, 6)}." for at in range(start, start + number)]


def texts(number):
    return Dataset.from_dict({"source": lines(number)})


def write_corpus(folder, sizes=(90, 20, 5)):
    for at, size in enumerate(sizes):
        (folder / f"{at}.txt").write_text("\n".join(lines(size, 100 * at)))
    return [line for at, size in enumerate(sizes) for line in lines(size, 100 * at)]


def texts_in(rows, tokenizer):
    """Those that the labels of these packed rows spell, if none was divided."""
    spelt = "".join(tokenizer.decode([token for token in row if token >= 0]) for row in rows)
    return [text.strip() for text in spelt.split("</s>")[:-1]]


@pytest.fixture
def batches():
    seen = []

    def note(module, args, kwargs, output):
        if isinstance(module, UniversalTransformerForCausalLM) and module.training:
            seen.append(kwargs)

    with register_module_forward_hook(note, with_kwargs=True):
        yield seen


@pytest.fixture
def tokenized(monkeypatch):
    """The training texts that went through the tokenizer."""
    seen, real = [], corpus.text_ids
    monkeypatch.setattr(
        corpus, "text_ids", lambda tokenizer, batch: seen.extend(batch["source"]) or real(tokenizer, batch)
    )
    return seen


@pytest.mark.parametrize("config", [{}, {"transition": "sepconv", "position_embedding": "rotary"}])
def test_packed_texts_give_the_update_and_the_scores_of_separate_ones(tmp_path, batches, config):
    apart = train(texts(70), tmp_path / "apart", packing=False, **ONE_UPDATE, **config)
    assert train(texts(70), tmp_path / "packed", **ONE_UPDATE, **config) == pytest.approx(apart, rel=1e-4)
    assert [len(batch["labels"]) for batch in batches] == [66, 2]
    torch.testing.assert_close(weights(tmp_path / "packed"), weights(tmp_path / "apart"))
    limits = {load_model(tmp_path / name)[0].generation_config.max_new_tokens for name in ("apart", "packed")}
    assert len(limits) == 1


def test_chats_are_packed_only_if_asked_and_then_stay_whole_with_their_masks(tmp_path, batches):
    chats = [[{"role": "user", "content": line}, {"role": "assistant", "content": line[::-1]}] for line in lines(9)]
    (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    rows = read_texts(tmp_path / "chats.jsonl")[0]
    tokenizer = train_tokenizer(rows, "characters")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}|{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    for name, packing in (("apart", None), ("packed", True)):
        train(
            rows, tmp_path / name, packing=packing, tokenizer=tmp_path / "tokenizer", max_source_length=80, **ONE_UPDATE
        )
    assert len(batches[0]["labels"]) == 8 > len(batches[1]["labels"]) > 1
    torch.testing.assert_close(weights(tmp_path / "packed"), weights(tmp_path / "apart"))


def test_rows_are_full_and_a_batch_grows_with_the_corpus_unless_the_model_is_trained(tmp_path, batches):
    settings = SMALL | {"max_steps": 1, "max_source_length": 64}
    train(texts(400), tmp_path / "small", **settings)
    train(texts(12_000), tmp_path / "large", **settings)
    train(texts(12_000), tmp_path / "tuned", start_from=tmp_path / "large", max_steps=1, max_source_length=64)
    small, large, tuned = batches
    assert large["input_ids"].shape == (32, 64) and large["attention_mask"].float().mean() > 0.95
    assert all(30 <= (batch["input_ids"] == 1).sum() / 2 <= 42 for batch in (small, tuned))  # 32 texts, as unpacked


def test_a_few_epochs_on_a_small_file_keep_their_updates(tmp_path, caplog):
    caplog.set_level("INFO", "transformers_ut")
    settings = SMALL | {"num_train_epochs": 1, "per_device_train_batch_size": 8}
    train(texts(42), tmp_path / "a", callbacks=[unasked := At()], **settings)
    train(texts(42), tmp_path / "b", callbacks=[asked := At()], packing=True, **settings)
    assert (len(unasked.steps), len(asked.steps)) == (5, 1)
    assert "Did not pack the texts, as that would leave 1 update" in caplog.text and "for 1 update of 8" in caplog.text


def test_a_resume_tokenizes_nothing_again_and_the_end_leaves_no_copy(tmp_path, tokenized):
    settings = SMALL | {"max_steps": 3, "save_steps": 1, "max_source_length": 32}
    train(texts(100), tmp_path / "whole", **settings)
    with pytest.raises(Killed):
        train(texts(100), tmp_path / "run", callbacks=[At(2, kill)], **settings)
    assert len(tokenized) == 2 * 95
    with pytest.raises(ValueError, match="differs in `packing`"):
        train(texts(100), tmp_path / "run", packing=False, **settings)
    train(texts(100), tmp_path / "run", **settings)
    assert len(tokenized) == 2 * 95 and not list(tmp_path.rglob("*.arrow"))
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


@pytest.fixture
def stream(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_WINDOW", 600)
    write_corpus(tmp_path)
    return lambda: read_texts(tmp_path / "*.txt", streaming=True)[0]


def test_an_epoch_of_a_stream_has_each_text_once_and_none_that_is_held_out(tmp_path, stream, batches):
    settings = SMALL | {"max_steps": 8, "per_device_train_batch_size": 29, "packing": False}
    held = train(stream(), tmp_path / "run", **settings)["rows"]
    seen = texts_in([row for batch in batches for row in batch["labels"].tolist()], load_model(tmp_path / "run")[1])
    epoch = len(whole := write_corpus(tmp_path)) - held
    first, second = seen[:epoch], seen[epoch : 2 * epoch]
    assert held and first != second and Counter(first) == Counter(second) == Counter({*seen} & {*whole})
    assert {int(text.split()[0]) // 100 for text in first[:29]} == {0, 1, 2}  # the files are mixed
    assert "on a stream of texts for 8 updates" in (tmp_path / "run/README.md").read_text()


@pytest.mark.parametrize("stop", [1, 4, 7])
def test_a_stream_resumes_at_its_next_row_and_skips_without_tokenizing(tmp_path, stream, batches, tokenized, stop):
    settings = SMALL | {"max_steps": 8, "save_steps": 1, "max_source_length": 24, "per_device_train_batch_size": 4}
    settings |= {"gradient_accumulation_steps": 2}
    train(stream(), tmp_path / "whole", **settings)
    whole, once = [batch["input_ids"].tolist() for batch in batches], len(tokenized)
    with pytest.raises(Killed):
        train(stream(), tmp_path / "run", callbacks=[At(stop, kill)], **settings)
    del batches[:], tokenized[:]
    train(stream(), tmp_path / "run", **settings)
    assert [batch["input_ids"].tolist() for batch in batches] == whole[2 * stop :]
    assert stop == 1 or len(tokenized) < once
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "whole"), rtol=0, atol=0)


def test_a_stream_tells_of_characters_that_come_after_its_tokenizer_was_learnt(tmp_path, stream, caplog):
    (tmp_path / "0.txt").write_text("\n".join([*lines(50), "ж"]))
    train(stream(), tmp_path / "run", tokenizer="characters", max_steps=1, **SMALL)
    assert "1 streamed row had characters" in caplog.text


def test_what_does_not_go_with_packing_or_a_stream_is_refused(tmp_path):
    stream = texts(9).to_iterable_dataset()
    for rows, settings, cause in [
        (pairs(), {"packing": True}, "`packing` does not apply"),
        (stream, {}, "give `max_steps`"),
        (stream, {"max_steps": 1, "save_strategy": "epoch"}, "no epochs"),
        (stream, {"max_steps": 1, "dataloader_num_workers": 2}, "`dataloader_num_workers` does not apply"),
        (pairs().to_iterable_dataset(), {"max_steps": 1}, "its only column"),
    ]:
        with pytest.raises(ValueError, match=cause):
            train(rows, tmp_path, **settings)
