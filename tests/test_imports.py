"""Which parts may import which."""

import ast
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest

from tests.support.processes import ROOT

PACKAGES = ("cache_core", "text_cache", "yoloe_cache")
# From the top down, as in docs/architecture.md.
LAYERS = {
    "yoloe_cache": [
        "cli",
        "server",
        "search teaching export",
        "labelling",
        "adapter",
        "detection",
        "network",
        "vocabulary",
        "encoder",
        "weights",
        "upstream",
        "runtimes media",
        "bundled families fingerprint messages",
    ],
    "text_cache": ["cli", "server", "responses", "local"],
}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for package in PACKAGES
    for file in (ROOT / package).rglob("*.py")
}


def imported_by(file):
    """Those inside functions and for type checking too."""
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module


IMPORTS = {module: FILES.keys() & imported_by(file) for module, file in FILES.items()}


@pytest.mark.parametrize("depth", [1, 2, None], ids=["packages", "folders", "modules"])
def test_there_is_no_import_circle(depth):
    graph = defaultdict(set)
    for module, others in IMPORTS.items():
        part, *parts = (".".join(name.split(".")[:depth]) for name in (module, *others))
        graph[part] |= set(parts) - {part}
    assert len(list(TopologicalSorter(graph).static_order())) >= len(PACKAGES)


def test_the_two_sides_share_only_the_core():
    for module, others in IMPORTS.items():
        assert {other.split(".")[0] for other in others} <= {module.split(".")[0], "cache_core"}, module


@pytest.mark.parametrize("package", LAYERS)
def test_each_folder_uses_only_those_under_it(package):
    height = {name: -line for line, names in enumerate(LAYERS[package]) for name in names.split()}
    parts = {module: module.split(".")[1] for module in FILES if module.startswith(f"{package}.")}
    assert set(parts.values()) == set(height)
    for module, part in parts.items():
        upward = [other for other in IMPORTS[module] & parts.keys() if height[parts[other]] > height[part]]
        assert not upward, module
