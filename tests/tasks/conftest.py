"""Small stand-ins for each publisher's files."""

import random

import pytest

from tests.data.conftest import cache  # noqa: F401  (keeps these tests out of the user's cache too)

TINY = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "per_device_train_batch_size": 4}
PEOPLE, ROOMS = ["Mary", "John", "Sandra"], ["garden", "office", "kitchen"]


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def stories(count, rng):
    for _ in range(count):
        (first, second), rooms = rng.sample(PEOPLE, 2), rng.choices(ROOMS, k=2)
        yield f"1 {first} went to the {rooms[0]}."
        yield f"2 Where is {first}? \t{rooms[0]}\t1"
        yield f"3 {second} moved to the {rooms[1]}."
        yield f"4 Where is {first}? \t{rooms[0]}\t1"


@pytest.fixture(scope="package")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("data"), random.Random(0)
    for folder, count in (("en", 10), ("en-10k", 30)):
        for number in range(1, 21):
            write(root / "tasks" / folder / f"qa{number}_name_test.txt", stories(3, rng))
            if (folder, number) != ("en-10k", 3):
                write(root / "tasks" / folder / f"qa{number}_name_train.txt", stories(count, rng))

    known = [f"{tag}\tthe {noun} of house {n}" for n in range(20) for tag, noun in (("VBZ", "key"), ("VBP", "keys"))]
    write(root / "numpred.val", [*known, known[0].replace("house 0", "it")])
    write(root / "numpred.test.1", [*known[:5], "VBZ\tthe key to doors", "VBP\tthe keys to it", "VBP\tthe dogs of it"])
    write(root / "numpred.test.2", ["VBP\tthe keys to the door of it"])

    words = ["she", "opened", "the", "door", "and", "saw", "nobody", "."]
    write(root / "train-novels" / "Horror" / "one.txt", (" ".join(rng.choices(words, k=40)) for _ in range(40)))
    for name in ("development", "test", "control_test_data"):
        write(root / f"lambada_{name}_plain_text.txt", ["she opened the door", "and she saw the doorknob"])

    for name in ("train", "val", "test_2016_flickr"):
        write(root / f"{name}.en", ["A dog runs.", "Two men sit.", "A man runs."] * 2)
        write(root / f"{name}.de", ["Ein Hund rennt.", "Zwei Männer sitzen.", "Ein Mann rennt."] * 2)
    return root
