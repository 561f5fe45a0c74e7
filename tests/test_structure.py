"""The package can be read from the bottom up."""

import ast
import graphlib
from collections import Counter, defaultdict
from pathlib import Path

import pytest

import jmp_rewrite

ROOT = Path(jmp_rewrite.__file__).parent
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): list(
        ast.walk(ast.parse(path.read_text("utf-8")))
    )
    for path in ROOT.rglob("*.py")
}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


@pytest.mark.parametrize("depth", [2, None], ids=["folders", "files"])
def test_no_imports_form_a_cycle(depth):
    part = lambda module: ".".join(module.split(".")[:depth])
    graph = defaultdict(set)
    for module, nodes in MODULES.items():
        graph[part(module)] |= set(map(part, imports(nodes))) - {part(module)}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises for a cycle.
    assert order.index("jmp_rewrite._policy") < order.index("jmp_rewrite._autocast")


def test_no_name_stands_for_two_classes():
    classes = (n.name for nodes in MODULES.values() for n in nodes if isinstance(n, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1 and name[0] != "_"] == []
