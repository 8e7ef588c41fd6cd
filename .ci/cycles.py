#!/usr/bin/env python3
"""Fails if modules of a crate import each other in a circle.

Siblings are compared at every level, each with all that it contains. A module may use what its
parent defines, and tests may use anything.

Usage: cycles.py SRC_FOLDER...
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from pathlib import Path

Module = tuple[str, ...]

NOT_CODE = re.compile(r"""//[^\n]*|r#".*?"#|'\\?.'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
INLINE_TESTS = re.compile(r"#\[cfg\(test\)\]\s*(?:pub\(\w+\) )?mod \w+ \{")
TOKEN = re.compile(r"\w+|::|\S")


def read_modules(src: Path) -> dict[Module, list[str]]:
    """Returns each module's tokens."""
    modules = {}
    for file in src.rglob("*.rs"):
        parts = file.relative_to(src).with_suffix("").parts
        if parts[0] in ("bin", "main") or any(part.endswith("tests") for part in parts):
            continue
        code = INLINE_TESTS.split(NOT_CODE.sub("", file.read_text()))[0]
        modules[parts[:-1] if parts[-1] in ("mod", "lib") else parts] = TOKEN.findall(code)
    return modules


def paths_in(tokens: list[str]) -> Iterator[Module]:
    """Yields every path, with those of `use a::{b, c}` spelled out."""
    prefixes: list[Module] = [()]
    path: Module = ()
    for before, token in pairwise(["", *tokens]):
        if token == "::":
            continue
        if token == "{" and before == "::":
            prefixes.append(path)
            path = ()
        elif before == "::":
            path += (token,)
        else:
            if len(path) > 1:
                yield path
            if token == "}" and len(prefixes) > 1:
                prefixes.pop()
            path = (*prefixes[-1], token) if token.isidentifier() else ()


def target_of(path: Module, user: Module, paths: dict[Module, list[Module]]) -> Module:
    """Returns the module that defines what `user` calls `path`, by way of any re-exports."""
    target = user
    for place, name in enumerate(path):
        if name == "crate":
            target = ()
        elif name == "super":
            target = target[:-1]
        elif (*target, name) in paths:
            target += (name,)
        elif name != "self":
            if place == 0 or target == user:
                return target
            imports = (it for it in paths.get(target, []) if it[-1] == name)
            return target_of(next(imports, ()), target, paths)
    return target


def find_cycle(src: Path) -> list[str]:
    """Returns the imports of one cycle, or none.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as src:
    ...     _ = Path(src, "lib.rs").write_text("pub use b::B;")
    ...     _ = Path(src, "a.rs").write_text("use crate::{B, other::C};")
    ...     _ = Path(src, "b.rs").write_text("// super::a::A")
    ...     find_cycle(Path(src))
    ...     _ = Path(src, "b.rs").write_text("fn f(_: super::a::A) {}")
    ...     sorted(find_cycle(Path(src)))
    []
    ['a uses crate::B', 'b uses super::a::A']
    """
    paths = {module: list(paths_in(tokens)) for module, tokens in read_modules(src).items()}
    uses: dict[Module, dict[Module, str]] = defaultdict(dict)
    for user in sorted(paths):
        for path in paths[user]:
            target = target_of(path, user, paths)
            for depth, (ours, theirs) in enumerate(zip(user, target, strict=False), start=1):
                if ours != theirs:
                    example = f"{'/'.join(user)} uses {'::'.join(path)}"
                    uses[user[:depth]].setdefault(target[:depth], example)
                    break
    try:
        TopologicalSorter(uses).prepare()
    except CycleError as error:
        return [uses[user][used] for used, user in pairwise(error.args[1])]
    return []


def main() -> int:
    cycles = {src: cycle for src in sys.argv[1:] if (cycle := find_cycle(Path(src)))}
    for src, cycle in cycles.items():
        print(f"{src} has a cycle; move what both sides need below them:", *cycle, sep="\n  ")
    return 1 if cycles else 0


if __name__ == "__main__":
    sys.exit(main())
