"""Saves the model's code with its weights, so that a checkpoint opens where the package is not installed."""

import ast
import builtins
import hashlib
import inspect
import re
import symtable
import sys
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.utils import cached_file

from ..configuration_universal_transformer import PARTS, REGISTER, UniversalTransformerConfig, part_name
from ..errors import UsageError
from ..model.parts.registry import PART_SOURCES, is_built_in, is_from_checkpoint

_MARK = "# Part of transformers-ut"
_PART_MARK = "# A user's part, saved by transformers-ut"
_CONFIGURATION, _MODELING = "configuration_universal_transformer", "modeling_universal_transformer"
CODE_FILES = (f"{_CONFIGURATION}.py", f"{_MODELING}.py")
PART_FILES = {field: f"custom_{field}.py" for field in PARTS}
# What both files hold in model_cards/, where the package is at hand.
CARD_CODE = f"{_MARK} (Apache-2.0). Saving the model writes the whole code.\nfrom transformers_ut import *\n"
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
            elif node.module in (_CONFIGURATION, "errors"):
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
    settings = configuration.read_text(encoding="utf-8")
    if line := re.search(r"^from \.errors import .*\n", settings, re.MULTILINE):
        settings = settings.replace(line[0], f"\n{inspect.getsource(UsageError)}\n")
    return {configuration.name: settings.encode(), modeling.name: code.encode()}


def _globals_read(code: str) -> set[str]:
    """A method's own variables are not among them."""
    tables, names = [symtable.symtable(code, "part", "exec")], set()
    for table in tables:
        tables += table.get_children()
        names |= {each.get_name() for each in table.get_symbols() if each.is_referenced() and each.is_global()}
    return names


def _extract(name: str, source: str, values: dict[str, Any]) -> list[str]:
    """A class of a file, after the imports, functions and classes that it uses, and its constants as they are now.

    The rest may be a training script, which must not run on loading, and whose secrets must not be published.
    """
    tree, lines = ast.parse(source), source.split("\n")
    definitions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    imports = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {'.' * node.level}{node.module or ''} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                imports[alias.asname or alias.name.partition(".")[0]].append(f"{origin}import {ast.unparse(alias)}")
    heading, defined, needed = [line for line in imports["annotations"] if "__future__" in line], {}, [name]
    for each in needed:
        if (definition := definitions.get(each)) is not None:
            first = min(node.lineno for node in (definition, *definition.decorator_list))
            defined[first] = "\n".join(lines[first - 1 : definition.end_lineno])
            needed += sorted(_globals_read(defined[first]) - {*needed})
        elif imports[each] and not any(line.startswith("from .") for line in imports[each]):
            heading += dict.fromkeys(imports[each])
        elif each in values and not each.startswith("__"):
            try:
                heading.append(f"{each} = {ast.literal_eval(repr(values[each]))!r}")
            except (ValueError, SyntaxError):
                raise LookupError(f"it reads the global `{each}`, which is not a plain constant") from None
    return ["\n".join(heading), *(defined[first] for first in sorted(defined))]


def part_code(field: str, name: str, cls: type) -> str | None:
    """The file that a checkpoint carries for a part. None for one of ours, or with a warning if there can be none."""
    if is_built_in(cls):
        return None
    try:
        if cls not in PART_SOURCES:
            raise LookupError("its source cannot be found at the top level of a file")
        code = _extract(cls.__name__, *PART_SOURCES[cls])
    except LookupError as reason:
        warnings.warn(
            f"The checkpoint cannot carry {cls.__name__}: {reason}. It opens only where `{REGISTER[field]}` has been "
            "called.",
            stacklevel=4,
        )
        return None
    registering = f"from transformers_ut import {REGISTER[field]}\n\n{REGISTER[field]}({name!r}, {cls.__name__})\n"
    return "\n\n\n".join((f"{_PART_MARK}. It runs only under `trust_remote_code=True`.", *code, registering))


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
    if checkpoint is None or not (
        trusted or any(is_from_checkpoint(part) for parts in PARTS.values() for part in parts.values())
    ):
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
            raise UsageError(f"`{field}={value!r}` is a checkpoint's own code, which needs `trust_remote_code=True`.")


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


def save_code(folder: Path, config: UniversalTransformerConfig, parts: dict[str, type]) -> None:
    """`parts` are the classes that the model holds, whose names another checkpoint may have taken over since."""
    files: dict[str, bytes | None] = dict(shipped_code())
    for field, file in PART_FILES.items():
        code = part_code(field, getattr(config, field), parts[field])
        files[file] = None if code is None else code.encode()
    folder.mkdir(parents=True, exist_ok=True)
    _write_code(folder, files)
    # In mid-training, Trainer pushes the folder above its checkpoints, and copies only config and weights there.
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        _write_code(folder.parent, files)
