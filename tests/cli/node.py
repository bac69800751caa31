"""One of two nodes, which runs `train` several times in its working directory: `first` or `again`."""

import json
import os
import signal
import sys
from pathlib import Path

from transformers_ut.cli import main
from transformers_ut.training import corpus
from transformers_ut.training.trainer import CheckedTrainer

COMMON = "train --train *.txt --head causal --hidden-size 8 --num-decoder-steps 2 --max-steps 6 --eval-steps 2"
COMMON += " --disable-tqdm --use-cpu --save-total-limit 3"
JOBS = {
    "packed": "--max-source-length 24 --per-device-train-batch-size 2",
    "stream": "--streaming --packing false --per-device-train-batch-size 10",
}


def run(job, output, *flags, stop=None):
    """Notes the labels that this node learns from. `stop` is called in the sixth update."""

    def step(trainer, model, inputs, *args):
        if stop and trainer.state.global_step == 5:
            stop()
        with Path(f"{output}.jsonl").open("a") as file:
            print(json.dumps(inputs["labels"].tolist()), file=file)
        return real_step(trainer, model, inputs, *args)

    CheckedTrainer.training_step = step
    return main([*COMMON.split(), *JOBS[job].split(), "--output", output, *flags])


def interrupt():
    raise KeyboardInterrupt


if __name__ == "__main__":
    real_step, second, corpus._WINDOW = CheckedTrainer.training_step, os.environ["RANK"] == "1", 600
    if sys.argv[1] == "first":
        assert run("packed", "refused", "--seed", os.environ["RANK"]) == run("packed", "taken") == 1
        assert run("packed", "refused", "--fsdp") == 1  # which Accelerate would ignore on CPUs
        assert run("packed", "packed-whole") == run("stream", "stream-whole") == 0
        assert run("packed", "packed", stop=interrupt) == 130
        run("stream", "stream", stop=lambda: second and os.kill(os.getpid(), signal.SIGKILL))
    else:
        assert run("packed", "packed") == run("stream", "stream") == 0
    os._exit(0)  # Gloo can deadlock with the interpreter's lock while a process group is freed.
