"""The folders of src/ depend on each other in the order that the manual gives."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
ORDER = re.findall(r"^\| `src/(\w+)/`", (ROOT / "docs/architecture.md").read_text(), re.MULTILINE)


def included_folders(folder):
    sources = [path for path in (ROOT / "src" / folder).rglob("*") if path.is_file()]
    return {name for path in sources for name in re.findall(r'#include "(\w+)/', path.read_text())}


def test_the_manual_lists_every_folder():
    assert sorted(ORDER) == sorted(path.name for path in (ROOT / "src").iterdir() if path.is_dir())


def test_a_folder_includes_only_earlier_ones():
    for rank, folder in enumerate(ORDER):
        assert included_folders(folder) <= set(ORDER[: rank + 1]), folder


def test_the_store_sees_no_context_pool_or_copy_from_inside():
    assert included_folders("store") <= {"core", "host", "io", "store"}
