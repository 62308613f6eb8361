"""Write docs/api/ from the package's docstrings. `make reference` runs this."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path

import rectified as rf

DOCS = Path(__file__).parent
PACKAGE = DOCS.parent / "rectified"
PAGES = {
    "training": ("drivers", "options", "training", "objectives", "runs", "nets"),
    "data": ("data", "couplings", "pairs", "errors"),
    "transport": ("ot",),
    "flows": ("flows",),
    "geometry": ("geometry", "evidence", "viz"),
}


def _public() -> Iterator[tuple[str, str, str]]:
    """Each name as users write it, the module that defines it, and its name there."""
    for prefix, index in [("rf.", "__init__.pyi"), ("rf.viz.", "viz/__init__.py")]:
        for node in ast.parse((PACKAGE / index).read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.module:
                module = node.module.removeprefix("rectified.")
                yield from ((prefix + alias.name, module, alias.name) for alias in node.names)


def _parameters(node: ast.FunctionDef | ast.ClassDef) -> str:
    if isinstance(node, ast.ClassDef):
        for member in node.body:
            if getattr(member, "name", None) == "__init__":
                return _parameters(member)
        fields = (member for member in node.body if isinstance(member, ast.AnnAssign))
        return ", ".join("=".join(ast.unparse(p) for p in (f.target, f.value) if p) for f in fields)
    for argument in ast.walk(node.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return ast.unparse(node.args).removeprefix("self").removeprefix("cls").removeprefix(", ")


def _options(name: str) -> list[tuple[str, str]]:
    """The fields of a class that are declared in options.py, each with its help."""
    kind = getattr(rf, name.removeprefix("rf."), None)
    entries = fields(kind) if hasattr(kind, "__dataclass_fields__") else ()
    return [
        (f"{e.name}={e.default!r}", e.metadata["help"]) for e in entries if "help" in e.metadata
    ]


def _entry(name: str, node: ast.FunctionDef | ast.ClassDef, level: str) -> Iterator[str]:
    is_property = any("property" in ast.unparse(mark) for mark in node.decorator_list)
    parameters = _parameters(node)
    yield f"\n{level} `{name}`\n"
    if parameters and not is_property and not _options(name):
        yield f"`{node.name}({parameters})`\n"
    is_list = False
    for line in (ast.get_docstring(node) or "").splitlines():
        is_list = line in ("Args:", "Attributes:", "Raises:") or (is_list and bool(line))
        is_item = is_list and line.startswith("    ") and not line.startswith("     ")
        if is_item:
            yield "- `{}`:{}".format(*line.strip().split(":", 1))
        else:
            yield line.strip() if is_list else line
    if options := _options(name):
        yield from ["", *(f"- `{option}`: {text}" for option, text in options)]
    for member in node.body if isinstance(node, ast.ClassDef) else ():
        if getattr(member, "name", "_")[0] != "_" and ast.get_docstring(member):
            yield from _entry(f"{name}.{member.name}", member, "###")


def pages() -> dict[Path, str]:
    """The text of each page."""
    lines = defaultdict(list)
    for public, module, name in sorted(_public(), key=lambda entry: entry[0].lower()):
        page = next(page for page, folders in PAGES.items() if module.split(".")[0] in folders)
        source = (PACKAGE / module.replace(".", "/")).with_suffix(".py").read_text("utf-8")
        for node in ast.parse(source).body:
            if getattr(node, "name", None) == name:
                lines[page] += _entry(public, node, "##")
    others = " · ".join(f"[{page}]({page}.md)" for page in PAGES)
    heading = "# Reference: {}\n\nFrom the docstrings, by `make reference`. " + others
    return {
        DOCS / "api" / f"{k}.md": "\n".join([heading.format(k), *v, ""]) for k, v in lines.items()
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
