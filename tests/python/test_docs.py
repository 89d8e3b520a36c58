"""Holds the docs to the source. That is read, since no environment can import every framework."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
API = (ROOT / "docs/api.md").read_text()
NOT_MADE_BY_USERS = {"Checkpoint", "Task", "SaveTask", "SaveStats", "Graph", "Operation"}
NOT_MADE_BY_USERS |= {"Captured"}


def statements_of(module):
    path = ROOT.joinpath("python", *module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(path.read_text()).body


def definition(module, name):
    return next(each for each in statements_of(module) if getattr(each, "name", None) == name)


def public_definitions(package):
    statements = statements_of(package)
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    homes = {alias.name: each.module for each in imports for alias in each.names}
    [listed] = (each for each in statements if ast.unparse(each).startswith("__all__ ="))
    return [definition(homes[name], name) for name in ast.literal_eval(listed.value)]


def signature(function):
    for each in ast.walk(function.args):
        if isinstance(each, ast.arg):
            each.annotation = None
    return "(" + re.sub("^self(, )?", "", ast.unparse(function.args)).replace("'", '"') + ")"


def fields(kind):
    return [each for each in kind.body if isinstance(each, ast.AnnAssign)]


def methods(kind):
    return {each.name: each for each in kind.body if isinstance(each, ast.FunctionDef)}


def arguments(node):
    """What follows its name on the page."""
    if isinstance(node, ast.FunctionDef):
        return "" if "property" in map(ast.unparse, node.decorator_list) else signature(node)
    if node.name in NOT_MADE_BY_USERS or node.name.endswith("Error"):
        return ""
    if "__init__" in methods(node):
        return signature(methods(node)["__init__"])
    defaults = (f"{each.target.id}={ast.unparse(each.value)}" for each in fields(node))
    return "(" + ", ".join(defaults).replace("'", '"') + ")"


def missing(spans):
    assert spans
    return [each for each in spans if f"`{each}`" not in API]


@pytest.mark.parametrize("part", ["", ".torch", ".paddle", ".transformers", ".lightning"])
def test_every_public_name_is_listed_with_its_signature(part):
    definitions = public_definitions(f"headrace{part}")
    assert missing([f"hr{part}.{each.name}{arguments(each)}" for each in definitions]) == []


def test_so_is_every_method_and_keyword():
    kinds = [each for each in public_definitions("headrace") if isinstance(each, ast.ClassDef)]
    spans = [
        f"{kind.name}.{name}{arguments(method)}"
        for kind in kinds
        for name, method in methods(kind).items()
        if not name.startswith("_")
    ]
    keywords = [
        definition("headrace._distributed._group", "CallOptions"),
        definition("headrace._program._program", "OperationOptions"),
    ]
    assert missing(spans + [each.target.id for kind in keywords for each in fields(kind)]) == []


def test_so_is_every_environment_variable():
    sources = [
        path
        for pattern in ("src/**/*.cpp", "backends/**/*.cpp", "python/**/*.py")
        for path in ROOT.glob(pattern)
    ]
    names = {name for path in sources for name in re.findall(r'"(HEADRACE_\w+)"', path.read_text())}
    assert missing(names) == []


def test_troubleshooting_quotes_messages_that_exist():
    patterns = ("src/**/*.cpp", "src/**/*.h", "backends/**/*.cpp", "python/**/*.py")
    source = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    source = re.sub(r'"\s*\n\s*f?"', "", source)  # joins a message that spans lines
    page = (ROOT / "docs/troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`[^|]*)", page, re.MULTILINE)
    quoted = {words for cell in cells for words in re.findall("`(.*?)`", cell)}
    made_at_run_time = {".headrace/lock", "No space left on device", "IsADirectoryError"}
    assert {words for words in quoted if words not in source} == made_at_run_time


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_relative_links_resolve():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []
