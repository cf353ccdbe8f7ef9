"""What the package shows by name is what it means to keep."""

import ast
import dataclasses
import inspect
from pathlib import Path

import pytest

import kvferry

PACKAGE = Path(kvferry.__file__).parent
PUBLIC_MODULES = sorted(
    str(path.relative_to(PACKAGE))
    for path in PACKAGE.rglob("*.py")
    if (path.name == "__init__.py" or not path.name.startswith("_"))
    and not path.parent.name.startswith("_")
)


def defined_by(statement):
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return [statement.name]
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        return [name.id for name in names if isinstance(name.ctx, ast.Store)]
    return []


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_a_module_lists_each_public_name_that_it_defines(module):
    """From the source, since a plug-in cannot be imported without its engine."""
    body = ast.parse((PACKAGE / module).read_text()).body
    (listed,) = [set(ast.literal_eval(s.value)) for s in body if "__all__" in defined_by(s)]
    defined = {name for s in body for name in defined_by(s) if not name.startswith("_")}
    imported = {a.name for s in body if isinstance(s, ast.ImportFrom) for a in s.names}
    assert defined <= listed <= defined | imported


def test_results_go_by_field_name_so_that_they_can_grow():
    for name in ["Plane", *[name for name in kvferry.__all__ if name.endswith("Info")]]:
        kind = getattr(kvferry, name)
        assert all(field.kw_only for field in dataclasses.fields(kind))
        assert not issubclass(kind, tuple)


def test_every_call_is_described_and_names_no_private_module():
    for name in set(kvferry.__all__) - {"NO_STREAM"}:
        value = getattr(kvferry, name)
        assert (value.__module__, bool(value.__doc__)) == ("kvferry", True)
    for kind in (kvferry.Context, kvferry.Pool, kvferry.Store, kvferry.Ticket):
        for name, method in inspect.getmembers(kind, inspect.isroutine):
            assert name.startswith("_") or method.__doc__, name
