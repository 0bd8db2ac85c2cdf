"""Fails if modules of one crate import one another in a circle, as files or as directories."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

CRATES = ["controller", "core", "enforce", "hook", "kubectl", "node"]
Module = tuple[str, ...]


def module_of(file: Path) -> Module:
    return file.parent.parts if file.stem in ("main", "lib", "mod") else file.with_suffix("").parts


def paths_in(tree: str) -> Iterator[Module]:
    """The paths that a `use` names, with its braces expanded."""
    group = re.search(r"\{([^{}]*)\}", tree)
    if not group:
        yield tuple(part.strip() for part in tree.split(" as ")[0].split("::"))
        return
    for item in filter(str.strip, group[1].split(",")):
        yield from paths_in(tree[: group.start()] + item + tree[group.end() :])


def imports_of(module: Module, source: str, modules: set[Module]) -> Iterator[Module]:
    yield from ((*module, child) for child in re.findall(r"^(?:pub )?mod (\w+);", source, re.MULTILINE))
    code = source.split("#[cfg(test)]\nmod tests {")[0]
    for tree in re.findall(r"\b((?:crate|super)::(?:\w+::)*(?:\{[^;]*\}|\w+))", code):
        for start, *rest in paths_in(tree):
            path = (*(module[:-1] if start == "super" else ()), *rest)
            while path not in modules:
                path = path[:-1]
            yield path


def circle_in(crate: Path) -> list[str]:
    sources = {module_of(file.relative_to(crate)): file.read_text() for file in crate.rglob("*.rs")}
    graph: defaultdict[str, set[str]] = defaultdict(set)
    for module, source in sources.items():
        for imported in set(imports_of(module, source, set(sources))) - {module}:
            graph["::".join(module)].add("::".join(imported))
            if module and imported and module[0] != imported[0]:
                graph[f"{module[0]}/"].add(f"{imported[0]}/")
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return [name or "the crate's root" for name in reversed(error.args[1])]
    return []


for name in CRATES:
    if circle := circle_in(Path(__file__).parent.parent / "src" / name):
        sys.exit(f"src/{name} has an import cycle: {' -> '.join(circle)}")
