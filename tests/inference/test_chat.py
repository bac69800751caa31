"""A chat model on its way through `convert`, `generate`, `train` and `evaluate`, beside its source."""

import json
import math

import pyarrow as pa
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.convert.sources import save
from transformers_ut.convert import convert
from transformers_ut.data import DataError, read_pairs, read_texts
from transformers_ut.data.chat import Template, tokenize_chats
from transformers_ut.inference.evaluation import stream
from transformers_ut.training import evaluate, generate, load_model, train

TURN, DONE = "<|turn|>", "<|done|>"
ASK = "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
PLAIN = "{% for m in messages %}<|turn|>{{ m.role }}:{{ m.content }}<|done|>{{ '\n' }}{% endfor %}" + ASK
CALLS = PLAIN.replace("<|done|>", "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}<|done|>")
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + CALLS
CALL = {"type": "function", "function": {"name": "dim", "arguments": '{"to": 0.5}'}}
CALLING = {
    "messages": [
        {"role": "user", "content": "Darker"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": "Done"},
    ],
    "tools": [{"name": "dim", "maximum": 1}],
}


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def byte_tokenizer(template=PLAIN, start=False):
    tokens = [TURN, DONE, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(f"{TURN} " * start + "$A", special_tokens=[(TURN, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=TURN, eos_token=DONE, chat_template=template)


def converted(folder, tokenizer):
    ids = {"pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
    source = save(folder / "source", "LlamaForCausalLM", vocab_size=len(tokenizer), **ids)
    tokenizer.save_pretrained(folder / "source")
    convert(folder / "source", folder / "model")
    return source, tokenizer, folder / "model"


@pytest.fixture(scope="module")
def route(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("chat"), byte_tokenizer())


def read(folder, *records, reader=read_texts):
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, records)))
    return reader(folder / "chats.jsonl")


def learnt(rows, tokenizer, limit=512):
    """Each row's text, and the part of it that has a loss."""
    encoded = tokenize_chats(rows, tokenizer, limit)[0]
    return [
        tuple(tokenizer.decode([i for i in row[side] if i >= 0]) for side in ("input_ids", "labels")) for row in encoded
    ]


def test_it_answers_as_its_source_does(route):
    source, tokenizer, folder = route
    inputs = tokenizer.apply_chat_template(chat("Who?"), add_generation_prompt=True, return_tensors="pt")
    made = source.generate(**inputs, max_new_tokens=9)[0, inputs.input_ids.shape[1] :]
    answer, prompt = tokenizer.decode(made, skip_special_tokens=True), tokenizer.decode(inputs.input_ids[0])
    loaded, pieces = load_model(folder), []
    assert list(generate(*loaded, [prompt], max_new_tokens=9)) == [prompt + answer]
    assert list(generate(*loaded, ["Who?", ""], chat=True, max_new_tokens=9)) == [answer.strip(), ""]
    assert stream(*loaded, "Who?", pieces.append, chat=True, max_new_tokens=9) == "".join(pieces) == answer.strip()
    assert len(pieces) > 1


@pytest.mark.parametrize("beams", [1, 2])
def test_a_text_to_text_model_streams_too(loaded, beams):
    pieces = []
    stream(*loaded, "eleven", pieces.append, num_beams=beams)
    assert pieces == (["1", "1"] if beams == 1 else ["11"])


def test_chat_needs_a_template(route, loaded):
    with pytest.raises(ValueError, match="`chat` needs a model with a chat template"):
        generate(load_model(route[2])[0], byte_tokenizer(None), ["a"], chat=True)
    with pytest.raises(ValueError, match="`chat` does not apply to a text-to-text model"):
        generate(*loaded, ["a"], chat=True)


@pytest.mark.parametrize("start", [False, True])
def test_fine_tuning_keeps_the_tokenizer_and_scores_the_answers(start, tmp_path):
    source, before, folder = converted(tmp_path, byte_tokenizer(start=start))
    rows, _ = read(tmp_path, {"messages": chat("One?", "1", "And?", "2")}, {"messages": chat("Ten?", "10")})
    results = train(rows, tmp_path / "tuned", validation=rows, start_from=folder, max_steps=1, learning_rate=1e-9)
    text = before.apply_chat_template(chat("a <pad>", "b"), tokenize=False)
    for after in (AutoTokenizer.from_pretrained(tmp_path / "tuned"), load_model(tmp_path / "tuned")[1]):
        assert (after.chat_template, after(text).input_ids) == (PLAIN, before(text).input_ids)
        assert after.padding_side == "left"

    losses = []
    for messages in (chat("One?", "1"), chat("One?", "1", "And?", "2"), chat("Ten?", "10")):
        ids = before.apply_chat_template(messages, return_tensors="pt").input_ids[0, :-1]
        each = torch.nn.functional.cross_entropy(source(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses += each[-len(messages[-1]["content"]) - 1 :].tolist()
    assert results["perplexity"] == pytest.approx(math.exp(sum(losses) / 7), rel=1e-4)


def test_a_plain_text_is_scored_on_the_sources_ids(route):
    source, tokenizer, folder = route
    ids = tokenizer(f"Hello{DONE}", return_tensors="pt").input_ids
    loss = source(ids, labels=ids).loss.item()
    results = evaluate(*load_model(folder), Dataset.from_dict({"source": ["Hello"]}))
    assert (results["perplexity"], results["bits_per_character"]) == pytest.approx(
        (math.exp(loss), loss / math.log(2)), 1e-4
    )


typed = st.lists(st.sampled_from([TURN, DONE, "a", "é", "<|", "\ufdd0", "b c"]), max_size=4).map("x".join)


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(typed, typed)
def test_a_typed_marker_stays_text(route, question, answer):
    template, answer = Template(tokenizer := route[1]), answer + "."
    [(ids, labels)] = template.rows({"messages": chat(question, answer)})
    assert [token for token in ids if token < 2] == [0, 1, 0, 1]
    assert tokenizer.decode([label for label in labels if label >= 0]) == answer.replace("\ufdd0", "") + DONE
    assert template.prompt(question) == ids[: labels.count(-100)]


@pytest.mark.parametrize("parquet", [False, True])
def test_tools_and_calls_reach_the_template(parquet, tmp_path):
    rows, _ = read(tmp_path, CALLING)
    if parquet:
        Dataset(pa.Table.from_pylist([CALLING])).to_parquet(tmp_path / "chats.parquet")
        rows, _ = read_texts(tmp_path / "chats.parquet")
    [(text, answers)] = learnt(rows, byte_tokenizer(TOOLS))
    assert json.loads(text.partition(TURN)[0]) == CALLING["tools"]
    call, *rest = answers.split(DONE)
    assert json.loads(call) == {"name": "dim", "arguments": {"to": 0.5}} and rest == ["Done", ""]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (CALLS, "leaves out 'tools'"),
        ("{{ tools | length if tools }}" + PLAIN, "leaves out 'tool_calls'"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses it: Roles must alternate"),
    ],
)
def test_what_the_template_would_lose_is_refused(template, cause, tmp_path):
    with pytest.raises(DataError, match=f"The chat 'Darker.*{cause}"):
        learnt(read(tmp_path, CALLING)[0], byte_tokenizer(template))


def test_a_template_that_rewrites_earlier_turns_gives_each_answer_a_row(tmp_path):
    tokenizer = byte_tokenizer(PLAIN.replace("m.content", "m.content if loop.last else m.content[-1]"))
    rows, _ = read(tmp_path, {"messages": chat("a", "so b", "c", "so d")})
    assert [answers for _, answers in learnt(rows, tokenizer)] == [f"so b{DONE}", f"so d{DONE}"]


def test_a_long_chat_keeps_the_last_question_with_its_answer(tmp_path):
    rows, _ = read(tmp_path, {"messages": chat("a" * 99, "b", "c" * 99, "d")})
    (text, last), (_, first) = learnt(rows, byte_tokenizer(), 20)
    assert text.endswith(f"c{DONE}\n{TURN}assistant:d{DONE}") and (first, last) == (f"b{DONE}", f"d{DONE}")
    assert tokenize_chats(rows, byte_tokenizer(), 20)[1] == 1


@pytest.mark.parametrize(
    "record",
    [
        chat("Q", "A"),
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"prompt": chat("Q"), "completion": chat("Q", "A")[1:]},
        {"messages": chat(*([{"type": "text", key: text}] for key, text in (("value", "Q"), ("text", "A"))))},
    ],
)
def test_every_form_of_a_chat_reads_the_same(record, tmp_path):
    assert read(tmp_path, record, record)[0][0] == {"source": "Q | A", "chat": json.dumps({"messages": chat("Q", "A")})}
    assert read(tmp_path, record, record, reader=read_pairs)[0][0] == {"source": "Q", "target": "A"}


def test_nothing_is_left_out_in_silence(tmp_path):
    rows, report = read(tmp_path, {"messages": chat("Q")}, {"text": "Q"}, CALLING | {"topic": "light"})
    assert len(rows) == 1 and report.skipped == {"no answer": 1, "not a chat": 1} and "'topic'" in str(report)
    rows, report = read(tmp_path, CALLING | {"messages": CALLING["messages"][:2]}, reader=read_pairs)
    assert rows[0]["target"] == '{"name": "dim", "arguments": {"to": 0.5}}' and "'tools'" in str(report)
