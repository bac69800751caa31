import numpy as np
import pytest
import torch
from transformers import AutoModelForSeq2SeqLM

from tests.convert.original import Original
from tests.convert.test_tensor2tensor import VECTORS, check, refused
from tests.tiny import close
from transformers_ut.convert import convert, from_tensor2tensor

TRAINED = VECTORS.with_name(f"{VECTORS.name}-trained")
TABLE = "training/universal_transformer/body/target_space_embedding/kernel"


def slot(rows, start=0.0, shape=(32, 8)):
    array = np.full(shape, start, np.float32)
    array[rows] += np.random.default_rng(0).uniform(1e-4, 1e-3, array[rows].shape)
    return array


def run(folder, space, **slots):
    """As the trainer leaves it: the settings lack the target space."""
    original = Original(target_space_id=space)
    del original.hparams["target_space_id"]
    original.variables |= {f"{TABLE}/{name}": array for name, array in slots.items()}
    original.save(folder)
    return original


@pytest.mark.skipif(not TRAINED.is_dir(), reason=f"Needs a run of t2t-trainer in {TRAINED}")
@torch.no_grad()
def test_a_run_of_the_authors_trainer(tmp_path):
    convert(TRAINED, tmp_path)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = {name: torch.tensor(array) for name, array in np.load(TRAINED / "io.npz").items()}
    source, target = expected["inputs"].long(), expected["targets"].long()
    logits = model(source, labels=target).logits
    print("largest difference", (logits - expected["logits"]).abs().max().item())
    close(logits, expected["logits"], 2e-5)
    right = (expected["logits"].argmax(-1) == target).all(1)
    assert right.any() and torch.equal(model.generate(source[right], max_new_tokens=9)[:, 1:], target[right])


@pytest.mark.parametrize("space", [0, 11, 31])
@pytest.mark.parametrize(
    "slots",
    [
        lambda row: {"Adam": slot([]), "Adam_1": slot([row])},
        lambda row: {"Momentum": slot([row])},
        lambda row: {"Adagrad": slot([row], start=0.1)},
        lambda row: {"Adafactor": slot([row], 1e-30, (32,)), "Adafactor_1": slot([3], shape=(8,))},
    ],
    ids=["adam", "momentum", "adagrad", "adafactor"],
)
def test_the_optimizers_slots_tell_it(slots, space, tmp_path):
    original = run(tmp_path, space, **slots(space))
    check(from_tensor2tensor(tmp_path), original)


@pytest.mark.parametrize(
    "slots",
    [{}, {"Adam": slot([])}, {"Adam": slot([3, 8])}, {"Adam": slot(...)}, {"Adam": slot([3]), "Adam_1": slot([8])}],
    ids=["no slots", "not trained", "two problems", "weight decay", "at odds"],
)
def test_where_the_files_do_not_tell_it_is_asked_for(slots, tmp_path):
    original = run(tmp_path, 8, **slots)
    refused(tmp_path, "Set `target_space_id`")
    check(from_tensor2tensor(tmp_path, target_space_id=8), original)


def test_the_argument_wins_and_a_doubt_is_voiced(tmp_path, caplog):
    original = run(tmp_path, 8, Adam=slot([3]))
    original.hparams["target_space_id"] = 5
    check(from_tensor2tensor(original.save(tmp_path), target_space_id=8), original)
    assert "row 3 was trained, not row 8" in caplog.text


@pytest.mark.parametrize("space", [-1, 32, True, "3"])
def test_it_must_be_a_row(space, tmp_path):
    refused(Original().save(tmp_path), "must be an integer from 0 to 31", target_space_id=space)


def test_it_is_refused_for_a_model_without_the_table(tmp_path):
    refused(Original(use_target_space_embedding=False).save(tmp_path), "has no effect", target_space_id=0)
