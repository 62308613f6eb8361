"""Write docs/api/ from the package's docstrings. `make reference` runs this."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parent
PACKAGE = DOCS.parent / "rectified"
PAGES = {
    "training": ("training", "reports", "cli", "nets"),
    "data": ("data", "couplings", "pairs", "errors"),
    "transport": ("ot",),
    "flows": ("flows",),
    "geometry": ("geometry", "viz"),
}


def _public() -> Iterator[tuple[str, str, str]]:
    """Each name as users write it, the module that defines it, and its name there."""
    for prefix, index in [("rf.", "__init__.pyi"), ("rf.viz.", "viz/__init__.py")]:
        for node in ast.parse((PACKAGE / index).read_text("utf-8")).body:
            if isinstance(node, ast.ImportFrom) and node.module:
                module = node.module.removeprefix("rectified.")
                module = module.replace("reports.illustrated", "training.reflow")  # only wraps it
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


def _entry(name: str, node: ast.FunctionDef | ast.ClassDef, level: str) -> Iterator[str]:
    is_property = any("property" in ast.unparse(mark) for mark in node.decorator_list)
    parameters = _parameters(node)
    yield f"\n{level} `{name}`\n"
    if parameters and not is_property:
        yield f"`{node.name}({parameters})`\n"
    for line in (ast.get_docstring(node) or "").splitlines():
        is_item = line.startswith("    ") and not line.startswith("     ")
        yield "- `{}`:{}".format(*line.strip().split(":", 1)) if is_item else line.strip()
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
