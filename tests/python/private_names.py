"""Reads an adapter's source to find the private names that it uses. It imports no framework."""

import ast
import re
from pathlib import Path


def private_names_in(path):
    """Gives the private imports, attributes and attribute-like strings of other packages."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in {"self", "super()"}:
            names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            names.update(node.value.split(".") if " " not in node.value else ())
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]
                names.update(() if "headrace" in parts else parts)
    return {name for name in names if re.fullmatch(r"_(?!headrace)[A-Za-z]\w*", name)}


def private_names_outside(compat):
    """Gives those of each other file in the package of the module `compat`, by relative path."""
    root = Path(compat.__file__).parent
    files = (path for path in root.rglob("*.py") if path.name != "_compat.py")
    return {
        str(path.relative_to(root)): names for path in files if (names := private_names_in(path))
    }


def untested_names(compat, test_file):
    """Gives the names that the module `compat` defines and the test file never uses."""
    defined = set()
    for node in ast.parse(Path(compat.__file__).read_text()).body:
        if isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Assign):
            defined.update(each.id for each in ast.walk(node.targets[0]) if hasattr(each, "id"))
    used = re.findall(r"\b_compat\.(\w+)", Path(test_file).read_text())
    return {name for name in defined.difference(used) if not name.startswith("_")}
