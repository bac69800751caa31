"""The BERT family on real sentences, converted and fine-tuned, beside the stock models."""

import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, pipeline

from tests.real.test_albert import NOUNS, PAIRS, asked, run, write
from tests.tiny import close

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [text for pair in PAIRS for text in pair]


def test_a_classifier_gives_the_sources_labels_and_scores(converted, capsys):
    names = (str(converted(SENTIMENT)), SENTIMENT)
    ours, stock = (pipeline("text-classification", name, function_to_apply="none")(TEXTS) for name in names)
    assert ours == [{**each, "score": pytest.approx(each["score"], abs=1e-4)} for each in stock]
    assert run(capsys, "generate", names[0], *TEXTS).split() == [each["label"] for each in stock]


def test_sentence_embeddings_are_the_sources(converted):
    texts = [*TEXTS, " ".join(TEXTS * 5)]  # The last is past the source's limit of 256 tokens.
    ours, stock = (SentenceTransformer(str(name), device="cpu") for name in (converted(EMBEDDER), EMBEDDER))
    assert len(stock.tokenizer(texts[-1], verbose=False).input_ids) > stock.max_seq_length
    close(ours.encode(texts), stock.encode(texts))


def test_a_reranker_gives_the_sources_scores(converted):
    ours, stock = (CrossEncoder(str(name), device="cpu").predict(PAIRS) for name in (converted(RERANKER), RERANKER))
    assert stock.min() < 0  # so it has no sigmoid, which is the default
    close(ours, stock)


def test_it_learns_from_pairs_with_no_conversion_and_keeps_its_tokenizer(tmp_path, capsys):
    def rows(nouns):
        seconds = {"yes": "The {} is here.", "no": "Nobody has ever seen a {} 🦄."}
        return [((f"I met a {n}.", text.format(n)), label) for n in nouns for label, text in seconds.items()]

    files = ["--train", write(tmp_path / "a.jsonl", rows(NOUNS))]
    files += ["--validation", write(tmp_path / "b.jsonl", rows(["horse"])), "--output", folder := tmp_path / "tuned"]
    settings = ["--max-steps", 12, "--per-device-train-batch-size", 4, "--save-strategy", "no", "--eval-strategy", "no"]
    run(capsys, "train", "--from", EMBEDDER, "--head", "classifier", *files, *settings)

    pairs, labels = map(list, zip(*rows(["cat", "pilot"]), strict=True))
    pipe, stock = pipeline("text-classification", str(folder)), AutoTokenizer.from_pretrained(EMBEDDER)
    assert [each["label"] for each in pipe(asked(pairs))] == labels
    for pair in [*PAIRS, ("Naïve Zürich unaffable!", "[MASK] in 北京")]:
        assert dict(pipe.tokenizer(*pair)) == dict(stock(*pair))
    assert pipe.tokenizer.tokenize("a 🦄") == ["a", "🦄"]
    assert "`apache-2.0`" in (folder / "README.md").read_text()
