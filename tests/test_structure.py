"""Rules about the shape of the package, read from its Python source.

`lint-imports` checks the order of its layers. The compiled modules are left out, since those for CUDA and HIP
have the same classes on purpose.
"""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "otptorch"


def parse_modules(package):
    """Each module's syntax tree, by its dotted name. A package's own file is `NAME.__init__`."""
    modules = {}
    for file in sorted(package.rglob("*.py")):
        name = ".".join(file.relative_to(package.parent).with_suffix("").parts)
        modules[name] = ast.parse(file.read_text())
    return modules


@pytest.fixture(scope="module")
def modules():
    found = parse_modules(PACKAGE)
    assert len(found) > 100
    return found


def shared_class_names(modules):
    """The names that several classes have, each with its modules. A leading underscore is ignored."""
    homes = defaultdict(list)
    for module, tree in modules.items():
        for node in tree.body:  # A nested class is known by its owner's name, as TorchTitan's configs are.
            if isinstance(node, ast.ClassDef):
                homes[node.name.lstrip("_")].append(module)
    return {name: where for name, where in homes.items() if len(where) > 1}


def imported_by(module, modules):
    """All that `module` imports of `modules`, inside functions and under TYPE_CHECKING too."""

    def module_named(name):
        return next((each for each in (name, f"{name}.__init__") if each in modules), None)

    found = set()
    for node in ast.walk(modules[module]):
        if isinstance(node, ast.Import):
            found.update(module_named(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parts = module.split(".")[: -node.level] if node.level else []
            source = ".".join(filter(None, [*parts, node.module]))
            for alias in node.names:
                found.add(module_named(f"{source}.{alias.name}") or module_named(source))
    # A package's own file imports itself in name only, as when it asks for one of its compiled modules.
    return found - {None, module}


def import_circle(modules):
    """The modules of one circle, or nothing."""
    graph = {module: imported_by(module, modules) for module in modules}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_no_two_classes_share_a_name(modules):
    assert shared_class_names(modules) == {}


def test_no_modules_import_each_other_in_a_circle(modules):
    assert import_circle(modules) == []


def test_the_checks_find_a_shared_name_and_a_circle_that_only_a_type_checker_would_follow(tmp_path):
    package = tmp_path / "sample"
    package.mkdir()
    (package / "first.py").write_text("from sample import second\nclass Thing: ...")
    (package / "second.py").write_text("if TYPE_CHECKING:\n    from .first import Thing\nclass _Thing: ...")
    modules = parse_modules(package)
    assert shared_class_names(modules) == {"Thing": ["sample.first", "sample.second"]}
    assert set(import_circle(modules)) == {"sample.first", "sample.second"}
