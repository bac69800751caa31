"""Fetches the model and config testers of the installed Transformers, which only its source distribution has."""

import subprocess
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

FILES = ("test_modeling_common.py", "test_configuration_common.py")

release = version("transformers")
folder = Path(__file__).parents[1] / ".cache" / f"transformers-{release}"
if not all((folder / name).exists() for name in FILES):
    with tempfile.TemporaryDirectory() as download:
        source_only = ["--no-deps", "--no-binary", "transformers", "--dest", download]
        subprocess.run(
            [sys.executable, "-m", "pip", "download", "-q", *source_only, f"transformers=={release}"], check=True
        )
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "__init__.py").touch()
        with tarfile.open(next(Path(download).glob("*.tar.gz"))) as archive:
            for name in FILES:
                (folder / name).write_bytes(archive.extractfile(f"transformers-{release}/tests/{name}").read())
