"""Tokenizers, trained on the data or pretrained."""

import copy
import json
import os
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from ..errors import DataError, gist
from .token_ids import require

if TYPE_CHECKING:  # Transformers takes seconds to import, and reading a file does not need it
    from transformers import PreTrainedTokenizerBase

_PAD, _EOS, _UNK = _SPECIAL = ["<pad>", "</s>", "<unk>"]
_BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
_DEFAULT_SIZES = {"characters": 32_000, "words": 32_000, "subwords": 8_000}
# A word or a sign, with the space before it. No space is lost, and no piece can spell a special token.
_WORD = r" ?\w+| ?[^\w\s]|\s"
_LEARNT_WORD = _WORD.replace("+", "{1,32}")  # the time to learn merges grows with the square of a word's length
_TOKENIZER_FILE = re.compile(r"tokenizer|vocab|\.model$|\.spm$")
_MODEL_INPUTS = ["input_ids", "attention_mask"]


def train_tokenizer(
    dataset: Dataset, kind: Literal["characters", "words", "subwords"] = "subwords", vocab_size: int | None = None
) -> "PreTrainedTokenizerBase":
    """Learn one vocabulary for `source` and `target`, or for `words`. The same data always gives the same ids.

    Padding has id 0, the end token, which is appended to every text, 1, and the unknown token 2.

    Args:
        dataset: As one of the readers gives it. Labels and tags are not text, and stay out.
        kind: Subwords can spell any text. The other two turn what they have not seen into the unknown token.
        vocab_size: The most tokens to keep, special ones included: 8,000 subwords, or else 32,000, by default.
    """
    from transformers import PreTrainedTokenizerFast

    if kind not in _DEFAULT_SIZES:
        raise DataError(f"{kind!r} is not a kind of tokenizer. Choose characters, words or subwords.")
    size = _DEFAULT_SIZES[kind] if vocab_size is None else vocab_size
    reserved = _SPECIAL + _BYTES if kind == "subwords" else _SPECIAL
    if size <= len(reserved):
        raise DataError(f"A vocabulary of {kind} reserves {len(reserved)} tokens. Set `vocab_size` above that.")
    require(dataset, "words" if "words" in dataset.column_names else "source")

    model: models.Model
    trainer: trainers.Trainer
    if kind == "subwords":
        model = models.BPE(unk_token=_UNK, byte_fallback=True)
        # Left to itself, the trainer breaks ties between rare characters at random, and processes would disagree.
        alphabet = _commonest_characters(dataset, size - len(reserved))
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            min_frequency=2,
            special_tokens=reserved,
            initial_alphabet=alphabet,
            limit_alphabet=len(alphabet),
            show_progress=False,
        )
    else:
        model = models.WordLevel(unk_token=_UNK)
        trainer = trainers.WordLevelTrainer(vocab_size=size, special_tokens=reserved, show_progress=False)
    trained = _backend(model, kind)
    if kind == "subwords":
        trained.pre_tokenizer = pre_tokenizers.Split(Regex(_LEARNT_WORD), "isolated")
    trained.train_from_iterator(_texts(dataset), trainer)

    return PreTrainedTokenizerFast(
        tokenizer_object=_backend(trained.model, kind),  # afresh, or the byte tokens would count as special
        pad_token=_PAD,
        eos_token=_EOS,
        unk_token=_UNK,
        split_special_tokens=True,
        clean_up_tokenization_spaces=False,
        model_input_names=_MODEL_INPUTS,
    )


def load_tokenizer(name: str | os.PathLike[str]) -> "PreTrainedTokenizerBase":
    """Open a tokenizer from the Hub or a folder, and see that it pads and ends every text with its end token.

    Its ids stay its own, and a missing token is added: size the model by `len(tokenizer)`.
    """
    tokenizer = end_texts(open_tokenizer(name, generates=True))
    if tokenizer.pad_token_id == tokenizer.eos_token_id:
        tokenizer.add_special_tokens({"pad_token": _PAD})
    return tokenizer


def open_tokenizer(name: str | os.PathLike[str], generates: bool) -> "PreTrainedTokenizerBase":
    """As it was saved, so that it gives its source's ids. If it has no padding token, its end token pads."""
    from transformers import AutoTokenizer

    if Path(name).is_dir() and not any(_TOKENIZER_FILE.search(file) for file in os.listdir(name)):
        raise DataError(f"{name} has no tokenizer files. Give a folder that a tokenizer was saved to.")
    inputs = {"model_input_names": _MODEL_INPUTS} if generates else {}  # `generate` refuses token types
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **inputs)
        tokenizer("a")  # damaged settings show only in use
    except Exception as error:  # the Hub client, the network and the tokenizer classes share no base class
        cause = gist(error).replace("`", "'")  # or the command would show its words as flags
        raise DataError(f"No tokenizer loads from {name}: {cause}. Check the name or the folder.") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:  # what Transformers builds from a lone config
        raise DataError(f"{name} has no vocabulary. Give a model that comes with its tokenizer.")

    if tokenizer.eos_token is None and (generates or tokenizer.sep_token or tokenizer.pad_token is None):
        tokenizer.add_special_tokens({"eos_token": tokenizer.sep_token or _EOS})
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def end_texts(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """Makes it end every text with its end token, from which a text-to-text model learns to stop."""
    if (ids := tokenizer("a").input_ids)[-1:] != [tokenizer.eos_token_id]:
        if not tokenizer.is_fast:
            raise DataError("The tokenizer appends no end token. Choose another, or train one.")
        tokenizer.add_bos_token = tokenizer.eos_token_id != ids[0] == tokenizer.bos_token_id
        tokenizer.add_eos_token = True
    tokenizer.padding_side = "right"  # labels are padded on this side too, and must start at position 0
    return tokenizer


def causal_tokenizer(tokenizer: "PreTrainedTokenizerBase") -> "PreTrainedTokenizerBase":
    """A copy that begins every text with a start token and appends nothing, so that a prompt can be continued.

    The end token serves as the start token if there is none. Save this copy with a causal model.
    """
    if not tokenizer.is_fast:
        raise DataError("A causal model needs a fast tokenizer. Choose another, or train one.")
    tokenizer = copy.deepcopy(tokenizer)
    if tokenizer.bos_token is None:
        tokenizer.bos_token = tokenizer.cls_token or tokenizer.eos_token
    tokenizer.add_eos_token = False
    tokenizer.add_bos_token = True
    return tokenizer


def keep_first_space(tokenizer: "PreTrainedTokenizerBase", keep: bool) -> None:
    """Our words and subwords put a space before a text. Stripping it would glue parts that are decoded one by one."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend and isinstance(backend.normalizer, normalizers.Prepend) and backend.normalizer.prepend == " ":
        backend.decoder = _decoder(strip=not keep)


def trim_offsets(tokenizer: "PreTrainedTokenizerBase") -> None:
    """Leaves the space before a word out of its offsets, from which the stock pipeline makes an entity's span."""
    if tokenizer.is_fast and any(start == 1 for start, _ in tokenizer.backend_tokenizer.encode("a a").offsets):
        trim, backend = processors.ByteLevel(trim_offsets=True), tokenizer.backend_tokenizer
        backend.post_processor = processors.Sequence([trim, backend.post_processor])


def grow_vocabulary(tokenizer: "PreTrainedTokenizerBase", dataset: Dataset, vocab_size: int | None = None) -> int:
    """Adds the characters that the tokenizer does not know, or the words if it is one of words, and counts them.

    The commonest come first, up to `vocab_size` tokens in all. Old tokens keep their ids. `add_tokens` would not do:
    it ends a word at each added token, and decoding then puts a space there.
    """
    if not tokenizer.is_fast:
        return 0
    backend, unknown, before = tokenizer.backend_tokenizer, tokenizer.unk_token_id, len(tokenizer)
    pieces: Counter[str] = Counter()
    for texts in _texts(dataset):
        for text, ids in zip(texts, tokenizer(texts, add_special_tokens=False, verbose=False).input_ids, strict=True):
            if unknown in ids:
                text = backend.normalizer.normalize_str(text) if backend.normalizer else text
                words = backend.pre_tokenizer.pre_tokenize_str(text) if backend.pre_tokenizer else [(text, None)]
                pieces.update(word for word, _ in words if unknown in (t.id for t in backend.model.tokenize(word)))

    saved = json.loads(backend.to_str())
    model, vocab = saved["model"], tokenizer.get_vocab()
    if model["type"] != "WordLevel":  # a character may need another spelling inside a word, and at its end
        starts, ends = (("", model.get(key) or "") for key in ("continuing_subword_prefix", "end_of_word_suffix"))
        characters = Counter(character for word in pieces.elements() for character in word)
        pieces = Counter({start + c + end: n for c, n in characters.items() for start in starts for end in ends})
    room = _DEFAULT_SIZES["words"] if vocab_size is None else max(vocab_size - before, 0)
    if new := [piece for piece, _ in pieces.most_common() if piece not in vocab][:room]:
        vocab |= {piece: at for at, piece in enumerate(new, max(vocab.values()) + 1)}
        if model["type"] == "Unigram":  # a list, in which a piece's place is its id
            lowest = min(score for _, score in model["vocab"])
            model["vocab"] += [[piece, lowest] for piece in sorted(vocab, key=vocab.__getitem__)[len(model["vocab"]) :]]
        else:
            model["vocab"] = vocab
        backend.model = Tokenizer.from_str(json.dumps(saved)).model
    return len(new)


def _backend(model: models.Model, kind: str) -> Tokenizer:
    backend = Tokenizer(model)
    backend.post_processor = processors.TemplateProcessing(
        single=f"$A {_EOS}", pair=f"$A {_EOS} $B {_EOS}", special_tokens=[(_EOS, _SPECIAL.index(_EOS))]
    )
    if kind == "characters":
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
        backend.decoder = decoders.Fuse()
    else:
        backend.normalizer = normalizers.Prepend(" ")  # so the first word of a text is the token it is elsewhere
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "isolated")
        backend.decoder = _decoder(strip=True)
    if kind == "words":  # the space is taken off a word and put back, so that even an unknown word's offsets omit it
        off, back = pre_tokenizers.Split(Regex(r" (?=\S)"), "removed"), pre_tokenizers.Metaspace(" ", split=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([off, back, backend.pre_tokenizer])
    return backend


def _decoder(strip: bool) -> decoders.Decoder:
    return decoders.Sequence([decoders.ByteFallback(), decoders.Fuse(), *[decoders.Replace(Regex(r"\A "), "")] * strip])


def _texts(dataset: Dataset) -> Iterator[list[str]]:
    for batch in dataset.iter(1000):
        yield batch["source"] + batch.get("target", []) if "source" in batch else list(map(" ".join, batch["words"]))


def _commonest_characters(dataset: Dataset, number: int) -> list[str]:
    counts: Counter[str] = Counter()
    for texts in _texts(dataset):
        counts.update(" " + " ".join(texts))
    return [character for character, _ in counts.most_common(number)]
