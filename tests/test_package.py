"""How the package's modules depend on each other, and what importing it does."""

import ast
import collections
import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import jaxgibbs

ROOT = Path(__file__).parents[1]
ROWS = {
    "_core": 0,
    **dict.fromkeys(["discrete", "gaussian", "networks", "datasets"], 1),
    **dict.fromkeys(["information", "multiscale", "bounds", "_training"], 2),
    **dict.fromkeys(["flow", "posterior"], 3),
    "plot": 4,
    "cli": 5,
    "__init__": 6,
    "__main__": 6,
}
NAMESPACES = [each for each in jaxgibbs.__all__ if each.islower()]
PROBE = """
import sys, jax
before = dict(jax.config.values)
from jaxgibbs import *
print([name for name, value in before.items() if jax.config.values[name] != value])
heavy = "tensorflow_datasets", "matplotlib", "xarray", "pandas", "flax.nnx"
print([m for m in heavy if m in sys.modules])
"""


def imported(path):
    """Each name that a file imports from the package, as its parts after `jaxgibbs`."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, *parts = (prefix + alias.name).split(".")
                assert parts[:1] != ["_src"], f"{path} imports the private {package}._src"
                if package == "jaxgibbs" and parts:
                    yield parts


def test_a_module_imports_only_from_the_rows_above_its_own():
    pairs = {
        (path.relative_to(ROOT).parts[1].removesuffix(".py"), parts[0])
        for path in (ROOT / "jaxgibbs").rglob("*.py")
        for parts in imported(path)
    }
    assert ("flow", "information") in pairs
    assert {(a, b) for a, b in pairs if a != b and ROWS[b] >= ROWS[a]} == set()


@pytest.mark.parametrize("folder", ["jaxgibbs/cli", "experiments", "benchmarks"])
def test_only_the_public_api_is_used_by(folder):
    # That file holds proposed changes to the package itself.
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.stem != "candidate_changes"]
    names = [parts for path in paths for parts in imported(path)]
    private = [parts for parts in names if any(part.startswith("_") for part in parts)]
    assert names
    assert [parts for parts in private if parts[0] != "cli"] == []


def is_documented(member):
    """A NamedTuple or a dataclass without a docstring is given its own signature as one."""
    return bool(member.__doc__) and not member.__doc__.startswith(f"{member.__name__}(")


def test_a_generated_docstring_does_not_count():
    assert not is_documented(collections.namedtuple("Pair", "x y"))
    assert not is_documented(dataclasses.make_dataclass("Pair", ["x", "y"]))


@pytest.mark.parametrize("name", NAMESPACES)
def test_each_public_function_and_class_is_documented(name):
    module = importlib.import_module(f"jaxgibbs.{name}")
    members = [getattr(module, each) for each in module.__all__]
    own = [each for each in members if inspect.isfunction(each) or inspect.isclass(each)]
    assert [each for each in own if not is_documented(each)] == []
    assert f"::: jaxgibbs.{name}\n" in (ROOT / "docs" / "api" / f"{name}.md").read_text()


def docstring_faults(function):
    """Where a function's docstring falls short of its signature."""
    text, signature = inspect.getdoc(function) or "", inspect.signature(function)
    sections = dict(re.findall(r"^(\w+):\n((?: {4}.*\n|\n)*)", text + "\n", re.MULTILINE))
    listed = re.findall(r"^ {4}\*{0,2}(\w+): +\S", sections.get("Args", ""), re.MULTILINE)
    faults = [f"Args lacks {name}" for name in signature.parameters if name not in listed]
    faults += [f"{name} is no parameter" for name in listed if name not in signature.parameters]
    returns_something = signature.return_annotation not in (None, "None")
    if returns_something and not sections.get("Returns", "").strip():
        faults.append("no Returns")
    if ">>>" not in sections.get("Examples", ""):
        faults.append("no Examples")
    return faults


def test_a_docstring_that_falls_short_is_noticed():
    def stale(kept, *, added) -> int:
        """A summary.

        Args:
            kept: an entry that runs over two lines, and in which
                added: is no entry.
            removed: an entry without a parameter.
        """

    expected = ["Args lacks added", "removed is no parameter", "no Returns", "no Examples"]
    assert docstring_faults(stale) == expected


@pytest.mark.parametrize("name", NAMESPACES)
def test_each_public_function_documents_its_arguments_its_result_and_an_example(name):
    module = importlib.import_module(f"jaxgibbs.{name}")
    members = {each: inspect.unwrap(getattr(module, each)) for each in module.__all__}
    faults = {each: docstring_faults(f) for each, f in members.items() if inspect.isfunction(f)}
    assert faults
    assert {each: found for each, found in faults.items() if found} == {}


def test_the_citation_and_the_changelog_name_this_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text(encoding="utf-8")
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    assert changelog.startswith(f"# Changelog\n\n## {version}\n")


def test_importing_changes_no_setting_and_loads_nothing_heavy():
    assert subprocess.check_output([sys.executable, "-c", PROBE], text=True) == "[]\n[]\n"
