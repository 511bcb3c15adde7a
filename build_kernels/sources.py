"""The key of a kernel: a digest of all that decides its cubin, found without importing the DSL."""

from __future__ import annotations

import ast
import hashlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

from build_kernels import tuning
from build_kernels.request import Request
from fmha_runtime import manifest

ROOT = Path(__file__).parent.parent

_COMPILER = "build_kernels.compile"
_TUNING = "build_kernels.tuning"
_TABLES = {"tuning_for", "KINDS"}  # these reach the key through the one tuning and the one module that they give
_MANIFEST = "fmha_runtime.manifest"  # reaches the key through its two versions


def key(request: Request, dsl_version: str) -> str:
    module = tuning.KINDS[request.spec.kind].modules[request.spec.arch]
    settings = (request.spec, request.tuning, request.variant, dsl_version, manifest.FORMAT, manifest.CONVENTION)
    return hashlib.sha256(repr((settings, sorted(texts(module).items()))).encode()).hexdigest()[:12]


def texts(module: str) -> dict[str, str]:
    """The project's source that compiling `module`'s kernel reads, by module.

    Every kernel shares the tuning table, so of that file only the definitions that the others import count.
    """
    found: dict[str, str] = {}
    from_tuning: set[str] = set()
    pending = [module, _COMPILER]
    while pending:
        name = pending.pop()
        if name.startswith(_TUNING + "."):
            from_tuning.add(name.removeprefix(_TUNING + "."))
        elif name not in found and name not in (_TUNING, _MANIFEST) and (path := _path(name)):
            found[name] = path.read_text(encoding="utf-8")
            package = name if path.name == "__init__.py" else name.rpartition(".")[0]
            pending += [package, *_imports(found[name], package)]
    table = (ROOT / "build_kernels" / "tuning.py").read_text(encoding="utf-8")
    return found | {_TUNING: _definitions(table, frozenset(from_tuning - _TABLES))}


def _path(module: str) -> Path | None:
    """The file of one of the project's modules. The top-level packages hold nothing that is traced."""
    if not module.startswith(("build_kernels.", "fmha_runtime.")):
        return None
    stem = ROOT.joinpath(*module.split("."))
    return next((path for path in (stem / "__init__.py", stem.with_suffix(".py")) if path.is_file()), None)


@lru_cache(maxsize=256)
def _imports(text: str, package: str) -> tuple[str, ...]:
    """Every dotted name that a module imports, or reads off an import. Not all are modules."""
    try:
        nodes = list(ast.walk(ast.parse(text)))
    except SyntaxError:
        return ()  # compiling reports it, for just the kernels that import this module
    bound: list[tuple[str, str]] = []
    for node in nodes:
        if isinstance(node, ast.Import):
            bound += [(alias.asname or alias.name, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            origin = ".".join(parents + ([node.module] if node.module else []))
            bound += [("", origin), *((alias.asname or alias.name, f"{origin}.{alias.name}") for alias in node.names)]
    tables = {local for local, name in bound if name == _TUNING}
    read = [node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) in tables]
    return (*(name for _, name in bound), *(f"{_TUNING}.{name}" for name in read))


@lru_cache(maxsize=256)
def _definitions(text: str, names: frozenset[str]) -> str:
    """The top-level statements that define `names`, and those that they use in turn."""
    chosen = [node for node in ast.parse(text).body if names.intersection(_defined(node))]
    used = names | {node.id for statement in chosen for node in ast.walk(statement) if isinstance(node, ast.Name)}
    if used - _TABLES != names:
        return _definitions(text, used - _TABLES)
    lines = text.splitlines()
    return "\n".join(line for node in chosen for line in lines[node.lineno - 1 : node.end_lineno])


def _defined(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield statement.name
    else:
        yield from (n.id for n in ast.walk(statement) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
