"""Which columns of a file with a word on each line hold the words and the tags."""

import pytest

from transformers_ut.data import DataError, read_inputs, read_tagged

FIELDS = {
    "sentence": "s1 s1 s1 s1 s2 s2 s2",
    "number": "1 2 3 4 1 2 3",
    "word": "Mia Holt sings . Oslo waits .",
    "lemma": "mia holt sing . oslo wait .",
    "pos": "NNP NNP VBZ PUNCT NNP VBZ PUNCT",
    "chunk": "B-NP I-NP B-VP O B-NP B-VP O",
    "entity": "B-PER I-PER O O B-LOC O O",
    "inner": "O B-LOC O O O O O",
    "annotator": "kim kim - - lou - -",
    "blank": "_ _ _ _ _ _ _",
}


def conll(columns, header="", mark="\t"):
    lines = [mark.join(cells) for cells in zip(*(FIELDS[name].split() for name in columns.split()), strict=True)]
    return "\n".join([*[header.replace(" ", mark)] * bool(header), *lines[:4], "", *lines[4:]])


def sentences(name):
    return [FIELDS[name].split()[:4], FIELDS[name].split()[4:]]


@pytest.mark.parametrize(
    ("columns", "header", "tags"),
    [
        ("number word entity blank annotator", "", "entity"),
        ("word pos chunk entity", "", "entity"),
        ("word entity pos chunk", "", "entity"),
        ("number word entity inner", "", "entity"),
        ("sentence number word pos entity blank", "", "entity"),
        ("number entity word", "", "entity"),
        ("word pos lemma", "", "pos"),
        ("number word lemma pos blank", "", "pos"),
        ("word entity annotator", "Wort Etikett Wer", "entity"),
        ("lemma word pos", "Lemma Form POS", "pos"),
        ("pos word", "POS Token", "pos"),
    ],
)
def test_columns_are_chosen_by_what_they_hold(save, columns, header, tags):
    path = save(conll(columns, header), "a.conll")
    assert read_tagged(path)[0].to_dict() == {"words": sentences("word"), "tags": sentences(tags)}
    assert read_inputs(path, like="tagged")[0]["words"] == sentences("word")


def test_a_sheet_that_names_each_sentence_beside_its_first_word(save):
    path = save("Sentence #,Word,POS\nSentence: 1,Mia,NNP\n,,\n,sings,VBZ\nSentence: 2,Oslo,NNP\n,waits,VBZ\n")
    rows = read_tagged(path)[0].to_dict()
    assert rows == {"words": [["Mia", "sings"], ["Oslo", "waits"]], "tags": [["NNP", "VBZ"]] * 2}


def test_sentence_ids_with_no_header_and_no_blank_lines(save):
    path = save(conll("sentence word entity", mark=",").replace("\n\n", "\n"))
    assert read_tagged(path)[0].to_dict() == {"words": sentences("word"), "tags": sentences("entity")}


def test_labelled_texts_are_no_words_and_tags(save):
    with pytest.raises(DataError, match="whole texts, each with one label"):
        read_tagged(save("text,label\na fine film,pos\ntoo long,neg\n"))


def test_two_columns_that_could_be_the_tags_are_refused(save):
    path = save(conll("word pos annotator"), "a.conll")
    with pytest.raises(DataError, match=r"among 2 \('NNP'\), 3 \('kim'\). Set `target_column`"):
        read_tagged(path)
    assert read_tagged(path, target_column=2)[0].to_dict() == {"words": sentences("word"), "tags": sentences("pos")}


def test_pairs_of_strings_are_no_words_and_tags(save):
    path = save("puzzle,solution\n" + "".join(f"{n}..,{n}{n}\n" for n in range(10, 30)))
    with pytest.raises(DataError, match=r"column 2 .* holds no tags.*put spaces between the symbols"):
        read_tagged(path)
