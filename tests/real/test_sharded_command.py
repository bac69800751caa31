"""Under DeepSpeed and FSDP2, `train` validates, resumes, and saves the model that one process would."""

import pytest
import torch

from tests.data.conftest import cache  # noqa: F401  (keeps these tests out of the user's cache too)
from tests.processes import torchrun
from tests.real.sharded_command import JOBS, words
from tests.real.test_sharding import SHARDS_ON_CPU
from tests.training.test_corpus import write_corpus
from transformers_ut.cli import main
from transformers_ut.training import load_model

FSDP = pytest.param("fsdp", marks=pytest.mark.skipif(not SHARDS_ON_CPU, reason="This torch has no FSDP2 on a CPU"))


@pytest.mark.parametrize("engine", ["zero3", pytest.param("zero2", marks=pytest.mark.exhaustive), FSDP])
def test_the_command_trains_as_one_process_does(engine, tmp_path):
    write_corpus(tmp_path)
    (tmp_path / "pairs.csv").write_text("input,output\n" + "".join(f"{7**n},{n}\n" for n in range(17)))
    torchrun("tests.real.sharded_command", engine, tmp_path, DS_ACCELERATOR="cpu")
    for job in JOBS:
        assert main(words(job, tmp_path)) == 0
        two, one = (load_model(tmp_path / f"{job}-{name}")[0] for name in (engine, None))
        torch.testing.assert_close(two.state_dict(), one.state_dict(), atol=1e-5, rtol=0, msg=f"{job}: {{}}".format)
        assert two.num_parameters() == one.num_parameters()  # The embeddings are still tied.
