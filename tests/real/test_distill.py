"""A real tagger is taught to halt on plain sentences, and then used beside its source."""

import itertools

from transformers import pipeline

from tests.real.test_albert import run

SOURCE = "dslim/bert-base-NER"
NAMES = ("Marta", "Peter Blackburn", "Angela", "Kowalczyk", "John Smith", "Ahmed")
PLACES = ("Paris", "Germany", "Nairobi", "New York")
FORMS = ("{} lives in {}.", "Last year, {} left {}.", "{} likes it in {}.")


def test_a_distilled_tagger_finds_its_sources_entities_in_fewer_steps(tmp_path, capsys):
    lines = [form.format(*words) for form, *words in itertools.product(FORMS, NAMES, PLACES)]
    (data := tmp_path / "texts.txt").write_text("\n".join(lines))
    short = ["--max-steps", 4, "--max-drop", 0.2, "--num-encoder-steps", 6, "--save-strategy", "no"]
    table = run(capsys, "distill", SOURCE, "--data", data, "--output", folder := tmp_path / "quick", *short)
    assert float(dict(map(str.split, table.splitlines()))["mean_steps"]) < 6

    def entities(name):
        found = pipeline("token-classification", name, aggregation_strategy="first")(texts)
        return [[(each["word"], each["entity_group"]) for each in sentence] for sentence in found]

    texts = ["Kowalczyk flew to Germany, and Marta stayed in Paris.", "it is raining"]
    stock = entities(SOURCE)
    assert entities(str(folder)) == stock and len(stock[0]) == 4
