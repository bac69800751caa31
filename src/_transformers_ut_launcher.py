"""The entry point of the `transformers-ut` command.

Importing `transformers_ut` loads torch and Transformers, which takes seconds that `--help`, a usage error and `preview`
have no use for. So for the command alone, the package's `__init__` waits until a name is asked of it.
"""

import importlib.util
import sys
from typing import Any


def main() -> int:
    if "transformers_ut" not in sys.modules:
        _defer_init("transformers_ut")
    from transformers_ut.cli import main

    return main()


def _defer_init(name: str) -> None:
    # `importlib.util.LazyLoader` would not do: it loads a package as soon as one of its modules is imported.
    spec = importlib.util.find_spec(name)
    assert spec and spec.loader
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    execute = spec.loader.exec_module

    def load(attribute: str) -> Any:
        del package.__dict__["__getattr__"]
        execute(package)
        return getattr(package, attribute)

    package.__dict__["__getattr__"] = load
