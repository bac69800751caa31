import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def python(*arguments, cwd=ROOT, status=0, executable=sys.executable, **variables):
    """Runs Python to its end and returns what it printed. The time limit only turns a hang into a failure."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **{name: str(value) for name, value in variables.items()}}
    command = [executable, *map(str, arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=cwd, env=environment, text=True, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=600)
        finally:
            process.terminate()  # Not a kill, so that torchrun ends its workers.
    assert process.returncode == status, output + errors
    return output


def torchrun(module, *arguments, **variables):
    """Runs a module in two processes that meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    variables = {"GLOO_SOCKET_IFNAME": LOOPBACK, "HF_HUB_OFFLINE": 1} | variables
    return python("-m", "torch.distributed.run", "--nproc-per-node", 2, *address, "-m", module, *arguments, **variables)
