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

from transformers.utils import CONFIG_NAME, cached_file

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


def _statements(source: str) -> dict[str, tuple[int, str]]:
    """For each name that a file imports, defines or sets to a constant: the line and the text that do only that."""
    tree, lines = ast.parse(source), source.split("\n")
    found: dict[str, tuple[int, str]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                name, text = alias.asname or alias.name.partition(".")[0], f"{origin}import {ast.unparse(alias)}"
                beside = f"{found[name][1]}\n" if "." in text and not origin and name in found else ""  # a.b and a.c
                found[name] = (0, beside + text) if beside or name not in found else found[name]
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            first = min(each.lineno for each in (node, *node.decorator_list))
            found[node.name] = first, "\n".join(["\n", *lines[first - 1 : node.end_lineno], "\n"])
        elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            sides = node.targets[0] if isinstance(node, ast.Assign) else node.target, node.value
            several = all(isinstance(side, ast.Tuple) for side in sides)
            for target, value in zip(*(side.elts for side in sides), strict=False) if several else [sides]:  # type: ignore[attr-defined]
                # A call would run the script on loading, and it or a look-up could give another value there.
                if not any(isinstance(each, ast.Call | ast.Subscript) for each in ast.walk(value)):
                    found[ast.unparse(target)] = node.lineno, f"{ast.unparse(target)} = {ast.unparse(value)}"
    return found


def _described(value: Any) -> str:
    """Alike for two runs of the same text, unless the value, a class's attribute or a default was changed since."""
    members = vars(value).items() if isinstance(value, type) else [("", value)]
    plain = [(name, each, getattr(each, "__defaults__", None)) for name, each in members if not name.startswith("__")]
    return re.sub(r" at 0x\w+|[\w<>.]+\.(?=\w+'>)", "", repr(plain))


def _extract(name: str, source: str, running: dict[str, Any]) -> str:
    """The text of a class, and of what it uses in its file.

    The rest may be a training script, which must not run on loading, and whose secrets must not be published.
    """
    statements, needed = _statements(source), [name]
    for each in needed:
        if each not in statements:
            raise LookupError(f"it reads the global `{each}`, which is not a plain constant")
        used = _globals_read(statements[each][1]) & running.keys()
        needed += sorted(other for other in used if other not in needed and not other.startswith("__"))
    future = [text for _, text in statements.values() if text.startswith("from __future__")]
    code = "\n".join([*future, *(text for _, text in sorted(statements[each] for each in needed))])
    try:
        copied = _run(code, "<the copy of a part>")
    except (ImportError, NameError) as error:
        raise LookupError(f"it does not run without the rest of its file ({error})") from error
    for each in needed:
        if copied[each] is not running[each] and _described(copied[each]) != _described(running[each]):
            raise LookupError(f"`{each}` is no longer what the file's text says")
    return re.sub(r"\n{4,}(?=\S)", "\n\n\n", code).strip()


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
            "called. A value that is known only when the script runs belongs in the part's `settings`.",
            stacklevel=4,
        )
        return None
    registering = f"from transformers_ut import {REGISTER[field]}\n\n{REGISTER[field]}({name!r}, {cls.__name__})\n"
    return "\n\n\n".join((f"{_PART_MARK}. It runs only under `trust_remote_code=True`.", code, registering))


def _run(code: str, path: str) -> dict[str, Any]:
    """In a checkpoint's own code, `transformers_ut` means that code, which has the same public names."""
    module = ModuleType(f"checkpoint_parts_{hashlib.sha256(code.encode()).hexdigest()[:16]}")
    if __name__.endswith(_MODELING):

        def importing(name: str, *args: Any, **kwargs: Any) -> Any:
            return sys.modules[__name__] if name == "transformers_ut" else builtins.__import__(name, *args, **kwargs)

        vars(module)["__builtins__"] = {**vars(builtins), "__import__": importing}
    module.__file__, sys.modules[module.__name__] = path, module
    exec(compile(code, path, "exec"), vars(module))
    return vars(module)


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
                _run(Path(path).read_text(encoding="utf-8"), path)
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
    if not re.fullmatch(r"checkpoint-\d+", folder.name):
        return
    if (folder.parent / CONFIG_NAME).exists():  # That model needs its own parts, though newer code opens it too.
        for file in PART_FILES.values():
            above = folder.parent / file
            if (ours := files.pop(file)) and not (above.exists() and above.read_bytes() == ours):
                warnings.warn(
                    f"{folder.parent} holds a model with other parts, and keeps them. A push of that folder in "
                    f"mid-training would lack this model's {file}.",
                    stacklevel=3,
                )
    _write_code(folder.parent, files)
