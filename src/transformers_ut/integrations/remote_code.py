"""Saves the model's code with its weights, so that a checkpoint opens where the package is not installed."""

import ast
import builtins
import hashlib
import inspect
import re
import symtable
import sys
import warnings
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.utils import cached_file

from ..configuration_universal_transformer import PARTS, REGISTER, UniversalTransformerConfig, part_name
from ..model.parts.registry import PART_SOURCES, is_built_in, is_from_checkpoint

_MARK = "# Part of transformers-ut"
_PART_MARK = "# A user's part, saved by transformers-ut"
_CONFIGURATION, _MODELING = "configuration_universal_transformer", "modeling_universal_transformer"
CODE_FILES = (f"{_CONFIGURATION}.py", f"{_MODELING}.py")
PART_FILES = {field: f"custom_{field}.py" for field in PARTS}
_HUB_ARGUMENTS = ("cache_dir", "force_download", "proxies", "token", "revision", "local_files_only", "subfolder")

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
        if path in self.sections:
            return
        text = path.read_text(encoding="utf-8")
        tree, lines = ast.parse(text), text.splitlines()
        body = next(node for node in tree.body[1:] if not isinstance(node, ast.Import | ast.ImportFrom))
        heading = tree.body[1 : tree.body.index(body)]
        for node in heading:
            if not (isinstance(node, ast.ImportFrom) and node.level):
                self.imports.add(ast.unparse(node))
            elif node.module == _CONFIGURATION:
                self.from_config.update(alias.name for alias in node.names)
            else:
                self.add(path.parents[node.level - 1] / f"{str(node.module).replace('.', '/')}.py")
        about = "".join(f"# {line}".rstrip() + "\n" for line in (ast.get_docstring(tree) or "").splitlines())
        code = "\n".join(lines[heading[-1].end_lineno :]).strip()
        self.sections[path] = f"# {f' {path.name} ':=^100}\n{about}\n\n{code}\n"

    def text(self) -> str:
        return "\n\n".join(
            (
                f"{_MARK} (Apache-2.0), joined from its sources. The loop is in `Recurrence`; the heads come last.",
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


def _names(node: ast.AST, context: type) -> set[str]:
    return {found.id for found in ast.walk(node) if isinstance(found, ast.Name) and isinstance(found.ctx, context)}


def _defines(statement: ast.AST) -> set[str]:
    """The global names that a statement binds or assigns into."""
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {name for target in targets for name in _names(target, ast.expr_context)}
    if isinstance(statement, ast.If) and "__name__" in _names(statement.test, ast.Load):
        return set()
    return {name for child in ast.iter_child_nodes(statement) for name in _defines(child)}


def _reads(code: str) -> set[str]:
    """The global names that some code reads. A method's own variables are not among them."""
    tables, names = [symtable.symtable(code, "part", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global()}
    return names


def part_code(field: str, name: str, cls: type) -> str | None:
    """A part's file, without the statements that its class does not need.

    The rest may be a training script, which must not run on loading, and whose secrets must not be published.
    """
    if not (source := PART_SOURCES.get(cls)):
        return None
    statements, lines = ast.parse(source).body, source.split("\n")
    imported = {name for each in statements if isinstance(each, ast.Import) for name in _defines(each)}
    needed, kept = {cls.__name__, "*", "annotations"}, dict[ast.stmt, str]()
    while found := [each for each in statements if each not in kept and _defines(each) & needed]:
        for each in found:
            first = min([each.lineno, *(decorator.lineno for decorator in getattr(each, "decorator_list", []))])
            # Assigning into a module, as into `os.environ`, is the script's business.
            wanted = isinstance(each, ast.Import) or _defines(each) & needed - imported
            kept[each] = "\n".join(lines[first - 1 : each.end_lineno]) if wanted else ""
            needed |= _reads(kept[each])
    code = [f"{_PART_MARK}. It runs only under `trust_remote_code=True`.", *filter(None, map(kept.get, statements))]
    code.append(f"from transformers_ut import {REGISTER[field]}\n\n{REGISTER[field]}({name!r}, {cls.__name__})\n")
    return "\n\n".join(code)


def _run_part_file(path: str) -> None:
    """In a checkpoint's own code, `transformers_ut` means that code, which has the same public names."""
    code = Path(path).read_text(encoding="utf-8")
    module = ModuleType(f"checkpoint_parts_{hashlib.sha256(code.encode()).hexdigest()[:16]}")
    if __name__.endswith(_MODELING):

        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            return sys.modules[__name__] if name == "transformers_ut" else builtins.__import__(name, *args, **kwargs)

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": importing}
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(code, path, "exec"), vars(module))


def load_parts(checkpoint: Any, kwargs: dict[str, Any]) -> None:
    """Registers the parts that a checkpoint carries, if it is trusted. A part that the caller has registered stays."""
    trusted = kwargs.get("trust_remote_code") is True
    if checkpoint is None or not (trusted or any(map(is_from_checkpoint, PART_SOURCES))):
        return
    hub = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
    config: Any = kwargs.get("config")
    if not hasattr(config, "to_dict"):
        config = UniversalTransformerConfig.get_config_dict(config or checkpoint, **hub)[0] | kwargs
    for field, parts in PARTS.items():
        value = config.get(field) if isinstance(config, dict) else getattr(config, field)
        if value is None or ((known := parts.get(part_name(value))) and not is_from_checkpoint(known)):
            continue
        if trusted:
            if path := cached_file(checkpoint, PART_FILES[field], _raise_exceptions_for_missing_entries=False, **hub):
                _run_part_file(path)
        elif known:  # Another checkpoint brought a part of this name, which need not be the same.
            raise ValueError(f"`{field}={value!r}` is a checkpoint's own code, which needs `trust_remote_code=True`.")


def _write_code(folder: Path, files: dict[str, bytes | None]) -> None:
    for name, code in files.items():
        path = folder / name
        if path.exists() and not path.read_bytes().startswith((_MARK.encode(), _PART_MARK.encode())):
            if code is not None:
                warnings.warn(
                    f"{path} is not ours and stays as it is, so `trust_remote_code` will load it in place of the "
                    "model's code. Rename it and save again.",
                    stacklevel=4,
                )
        elif not path.exists() or path.read_bytes() != code:
            path.unlink(missing_ok=True)  # It may be a link into the Hub's cache.
            if code is not None:
                path.write_bytes(code)


def save_code(folder: Path, config: UniversalTransformerConfig) -> None:
    files: dict[str, bytes | None] = {**shipped_code(), **dict.fromkeys(PART_FILES.values())}
    for field, file in PART_FILES.items():
        if is_built_in(part := config.part(field)):
            continue
        if code := part_code(field, getattr(config, field), part):
            files[file] = code.encode()
        else:
            warnings.warn(
                f"The source of {part.__name__} cannot be found, so the checkpoint does not carry it, and opens only "
                f"where `{REGISTER[field]}` has been called. Define the class at the top level of a file.",
                stacklevel=3,
            )
    folder.mkdir(parents=True, exist_ok=True)
    _write_code(folder, files)
    # In mid-training, Trainer pushes the folder above its checkpoints, and copies only config and weights there.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        _write_code(folder.parent, files)
