"""Checking an engine's version, and putting our names in place of its own."""

import importlib
import importlib.metadata
import re
import sys
from collections.abc import Callable, Mapping

from kvferry import __version__


def _release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"[0-9]+(\.[0-9]+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()


def require_version(distribution: str, first: str, last: str | None = None) -> str:
    """Return the installed version if it is from `first` to `last`, and else raise RuntimeError.

    A bound covers all that it is a prefix of: "1.2" takes 1.2.0rc1 and 1.2.7.post1.
    """
    followed = f"{first} to {last}" if last else first
    wanted = f"this drop-in of kvferry {__version__} follows {distribution} {followed}"
    try:
        installed = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        raise RuntimeError(f"{wanted}, which is not installed") from None
    found, low, high = _release(installed), _release(first), _release(last or first)
    if found < low or found[: len(high)] > high:
        raise RuntimeError(
            f"{wanted}, but {distribution} {installed} is installed, and its calls may have other "
            "units or layouts"
        )
    return installed


def require_vllm() -> None:
    require_version("vllm", "0.36")


def rebind(module_name: str, names: Mapping[str, object], *packages: str) -> Callable[[], None]:
    """Replace names of a module, all or none, and return the call that undoes it.

    What its own package, or one of `packages`, has already imported from it is replaced too.
    """
    module = importlib.import_module(module_name)
    if missing := [name for name in names if not hasattr(module, name)]:
        raise RuntimeError(f"{module_name} has no {', '.join(missing)}, so nothing was replaced")
    old = {name: getattr(module, name) for name in names}
    # Equal constants are one object, so only functions and classes can be traced.
    successors = {id(value): names[name] for name, value in old.items() if callable(value)}
    changes = [(module, name, old[name], names[name]) for name in names]
    roots = {module_name.partition(".")[0], *packages}
    for path, importer in list(sys.modules.items()):
        if path.partition(".")[0] in roots and importer is not module:
            changes += [
                (importer, name, value, successors[id(value)])
                for name, value in list(getattr(importer, "__dict__", {}).items())
                if id(value) in successors
            ]
    for holder, name, _, new in changes:
        setattr(holder, name, new)

    def undo() -> None:
        for holder, name, previous, _ in changes:
            setattr(holder, name, previous)

    return undo
