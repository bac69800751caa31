"""Which row of tensor2tensor's target-space table a run used. It is the problem's, so the trainer does not save it."""

import logging

import numpy as np

from ..errors import UsageError
from .hparams import HParams

TARGET_SPACES = 32

logger = logging.getLogger(__name__)


def target_space(given: int | None, hparams: HParams, slots: list[np.ndarray]) -> int:
    """The row that is `given`, or else that was added to the settings, or else that the optimizer trained."""
    trained = _trained_row(slots)
    if given is not None:
        row, name = given, "`target_space_id`"
    elif "target_space_id" in hparams.values:
        row, name = hparams.values["target_space_id"], f"'target_space_id' in {hparams.path}"
    elif trained is not None:
        row, name = trained, "the optimizer's state"
    else:
        raise UsageError(
            f"The files in {hparams.path.parent} do not tell which target space was trained. Set `target_space_id` to "
            "that of the problem: 0 for most text problems, translation included, and 11 for algorithmic ones."
        )
    if type(row) is not int or not 0 <= row < TARGET_SPACES:
        raise UsageError(f"{name} must be an integer from 0 to {TARGET_SPACES - 1}, got {row!r}.")
    logger.info(f"Of target_space_embedding, kept only row {row}, as {name} says.")
    if trained not in (None, row):
        logger.warning(f"The optimizer's state shows that row {trained} was trained, not row {row}.")
    return row


def _trained_row(slots: list[np.ndarray]) -> int | None:
    """Rows that got no gradient stay alike in every slot, whatever the optimizer starts them at."""
    found = set()
    for slot in slots:
        if slot.shape[:1] == (TARGET_SPACES,):
            rows = slot.reshape(TARGET_SPACES, -1)
            odd = np.flatnonzero((rows != np.median(rows, axis=0)).any(1))
            if len(odd) == 1:
                found.add(int(odd[0]))
    return found.pop() if len(found) == 1 else None
