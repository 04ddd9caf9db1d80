"""The import graph has no cycle, and docs/architecture.md draws it."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE_DIRECTORIES = [ROOT / "fastadv", ROOT / "kernels" / "fastadv_kernels"]


def read_module_graph(package_directories):
    """Map each module to the modules that it imports, at any depth of nesting."""
    paths = {
        ".".join(path.relative_to(directory.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for directory in package_directories
        for path in directory.rglob("*.py")
    }
    graph = {}
    for module, path in paths.items():
        imported = set()
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    if submodule in paths:
                        imported.add(submodule)
                    elif alias.name != "__version__":
                        imported.add(node.module)
        graph[module] = imported & paths.keys()
    return graph


def collapse_graph(graph, depth):
    """Merge the modules whose names share their first `depth` components."""

    def truncate_name(module):
        return ".".join(module.split(".")[:depth])

    collapsed = {}
    for module, imported in graph.items():
        edges = collapsed.setdefault(truncate_name(module), set())
        edges.update(map(truncate_name, imported))
        edges.discard(truncate_name(module))
    return collapsed


def require_acyclic(graph):
    max_depth = max(module.count(".") for module in graph) + 1
    for depth in range(1, max_depth + 1):
        graphlib.TopologicalSorter(collapse_graph(graph, depth)).prepare()


def reduce_transitively(graph):
    reachable = {}
    for node in graphlib.TopologicalSorter(graph).static_order():
        reachable[node] = graph[node].union(*(reachable[child] for child in graph[node]))
    return {
        (node, child)
        for node, children in graph.items()
        for child in children
        if not any(child in reachable[sibling] for sibling in children)
    }


def test_no_import_cycle_at_any_level():
    graph = read_module_graph(PACKAGE_DIRECTORIES)
    assert "fastadv.training.engine" in graph["fastadv.training.trainer"]
    require_acyclic(graph)


@pytest.mark.parametrize(
    "sources",
    [
        pytest.param({"a": "import demo.b", "b": "def load():\n    from demo import a"}, id="lazy import"),
        pytest.param(
            {"x/a": "import demo.y.a", "x/b": "", "y/a": "", "y/b": "from demo.x.b import name"}, id="between packages"
        ),
    ],
)
def test_cycle_is_detected(tmp_path, sources):
    for name, source in sources.items():
        path = tmp_path / "demo" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    graph = read_module_graph([tmp_path / "demo"])
    with pytest.raises(graphlib.CycleError):
        require_acyclic(graph)


def test_architecture_diagram_is_the_import_graph():
    graph = collapse_graph(read_module_graph(PACKAGE_DIRECTORIES), 2)
    del graph["fastadv"], graph["fastadv.__main__"]

    def get_node_name(module):
        return module.removeprefix("fastadv.").partition(".")[0]

    package_graph = {get_node_name(module): set() for module in graph}
    for module, imported in graph.items():
        package_graph[get_node_name(module)] |= set(map(get_node_name, imported)) - {get_node_name(module)}
    page = (ROOT / "docs" / "architecture.md").read_text()
    drawn_edges = {
        (source, target)
        for source, targets in re.findall(r"^ +(\w+) --> (.+)$", page, re.MULTILINE)
        for target in targets.split(" & ")
    }
    assert drawn_edges == reduce_transitively(package_graph)
