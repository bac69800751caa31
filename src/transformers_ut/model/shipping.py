"""Saves the model's code with its weights, so that a checkpoint opens where the package is not installed."""

import ast
import inspect
import re
import warnings
from functools import cache
from pathlib import Path

from ..configuration_universal_transformer import UniversalTransformerConfig

_MARK = "# Part of transformers-ut"
_CONFIGURATION, _MODELING = "configuration_universal_transformer", "modeling_universal_transformer"
CODE_FILES = (f"{_CONFIGURATION}.py", f"{_MODELING}.py")
# What the first release put beside those two.
_FORMER_FILES = (
    "attention block cache checks coordinates generation halting layer linear losses neighbours outputs packing "
    "pipeline pretrained recurrence shipping stacks transitions"
)

AUTO_CLASSES = {
    "AutoModel": "UniversalTransformerModel",
    "AutoModelForSeq2SeqLM": "UniversalTransformerForSeq2SeqLM",
    "AutoModelForTextEncoding": "UniversalTransformerEncoderModel",
    "AutoModelForSequenceClassification": "UniversalTransformerForSequenceClassification",
    "AutoModelForTokenClassification": "UniversalTransformerForTokenClassification",
    "AutoModelForCausalLM": "UniversalTransformerForCausalLM",
    "AutoModelForMaskedLM": "UniversalTransformerForMaskedLM",
    "AutoModelForQuestionAnswering": "UniversalTransformerForQuestionAnswering",
}
AUTO_MAP = {
    "AutoConfig": f"{_CONFIGURATION}.UniversalTransformerConfig",
    **{auto: f"{_MODELING}.{name}" for auto, name in AUTO_CLASSES.items()},
}


class _Bundle:
    """Source files as one, each after those that it imports."""

    def __init__(self) -> None:
        self.from_config: set[str] = set()
        self.imports: set[str] = set()
        self.sections: dict[Path, str] = {}

    def add(self, path: Path) -> None:
        text = path.read_text(encoding="utf-8")
        tree, lines = ast.parse(text), text.splitlines()
        body = next(node for node in tree.body[1:] if not isinstance(node, ast.Import | ast.ImportFrom))
        heading = tree.body[1 : tree.body.index(body)]
        for node in heading:
            if not (isinstance(node, ast.ImportFrom) and node.level):
                self.imports.add(ast.unparse(node))
            elif node.module == _CONFIGURATION:
                self.from_config.update(alias.name for alias in node.names)
            elif (
                needed := path.parents[node.level - 1] / f"{str(node.module).replace('.', '/')}.py"
            ) not in self.sections:
                self.add(needed)
        about = "".join(f"# {line}".rstrip() + "\n" for line in (ast.get_docstring(tree) or "").splitlines())
        code = "\n".join(lines[heading[-1].end_lineno :]).strip()
        self.sections[path] = f"# {f' {path.name} ':=^100}\n{about}\n\n{code}\n"

    def text(self) -> str:
        return "\n\n".join(
            (
                f"{_MARK} (Apache-2.0), joined from its sources. The loop is `Recurrence.loop`; the heads come last.",
                # First, because it checks the versions of the libraries.
                f"from .{_CONFIGURATION} import {', '.join(sorted(self.from_config))}",
                "\n".join(sorted(self.imports, reverse=True)) + "\n",
                *self.sections.values(),
            )
        )


@cache
def shipped_code() -> dict[str, bytes]:
    configuration = Path(inspect.getfile(UniversalTransformerConfig))
    modeling = configuration.with_name(CODE_FILES[1])
    code = modeling.read_text(encoding="utf-8")
    if not code.startswith(_MARK):  # Else this is a checkpoint's code, which is joined already.
        bundle = _Bundle()
        bundle.add(modeling)
        code = bundle.text()
    return {configuration.name: configuration.read_bytes(), modeling.name: code.encode()}


def _is_ours(path: Path) -> bool:
    return path.is_file() and path.read_bytes().startswith(_MARK.encode())


def _write_code(folder: Path) -> None:
    for name, code in shipped_code().items():
        path = folder / name
        if path.exists() and not _is_ours(path):
            warnings.warn(
                f"{path} is not ours and stays as it is, so `trust_remote_code` will load it in place of the model's "
                "code. Rename it and save again.",
                stacklevel=4,
            )
        elif not path.exists() or path.read_bytes() != code:
            path.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
            path.write_bytes(code)
    if all(_is_ours(folder / name) for name in CODE_FILES):
        for name in _FORMER_FILES.split():
            if _is_ours(path := folder / f"{name}.py"):
                path.unlink()


def save_code(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    _write_code(folder)
    # In mid-training, Trainer pushes the folder above its checkpoints, and copies only config and weights there.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        _write_code(folder.parent)
