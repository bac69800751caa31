import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd=ROOT, status=0, executable=sys.executable, **variables):
    """Runs Python to its end and returns what it printed. The time limit only turns a hang into a failure."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}
    command = [executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=200)
        finally:
            process.terminate()  # Not a kill, so that torchrun ends its workers.
    assert process.returncode == status, output + errors
    return output
