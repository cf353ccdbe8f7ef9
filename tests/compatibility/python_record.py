"""What a Python program relies on, as one stub. It is read from the source by griffe, since the
plug-ins cannot be imported without their engines."""

import re
from pathlib import Path

import griffe

Kind = griffe.ParameterKind
ONLY_KVFERRY_MAKES = ("Info", "View", "BatchMemcpyParams")


def load(folder):
    return griffe.load("kvferry", search_paths=[folder], allow_inspection=False)


def public_modules(module):
    yield module
    for name, inner in sorted(module.members.items()):
        if not inner.is_alias and inner.is_module and not name.startswith("_"):
            yield from public_modules(inner)


def public_members(holder):
    """With aliases resolved, and with what a class inherits from the package's own classes."""
    for name, member in sorted(holder.all_members.items()):
        if holder.is_module:
            exported = name in holder.exports if holder.exports else not member.is_alias
            public = name == "__version__" or (exported and not name.startswith("_"))
        else:
            public = not name.startswith("_") or (name.endswith("__") and member.is_function)
        if name == "__init__" and holder.name.endswith(ONLY_KVFERRY_MAKES):
            continue
        if public and not member.is_module:
            yield name, member.final_target if member.is_alias else member


def bases(cls):
    """The ones that `except` and isinstance can name."""
    names = {str(base).split(".")[-1] for one in [cls, *cls.mro()] for base in one.bases}
    return sorted(name for name in names - {cls.name} if re.fullmatch(r"[A-Z]\w*", name))


def signature(parameters):
    words = []
    for parameter, following in zip(parameters, [*parameters[1:], None], strict=False):
        stars = {Kind.var_positional: "*", Kind.var_keyword: "**"}.get(parameter.kind, "")
        if parameter.kind is Kind.keyword_only and not any(word[0] == "*" for word in words):
            words.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        words.append(stars + parameter.name + default)
        if parameter.kind is Kind.positional_only is not getattr(following, "kind", None):
            words.append("/")
    return ", ".join(words)


def tuple_fields(cls):
    fields = [member for member in cls.attributes.values() if "property" not in member.labels]
    kind = Kind.positional_or_keyword
    return [griffe.Parameter(field.name, kind=kind, default=field.value) for field in fields]


def stub_lines(holder):
    if holder.is_class and "NamedTuple" in bases(holder):
        yield f"def __new__(cls, {signature(tuple_fields(holder))}): ..."
    for name, member in public_members(holder):
        if member.is_class:
            yield f"class {name}:"
            yield from ("    " + line for line in [*stub_lines(member)] or ["..."])
        elif member.is_function:
            yield f"def {name}({signature(list(member.parameters))}): ..."
        else:
            yield f"{name} = ..."


def read_stub(package):
    """Each module is a class in it, with __ for its dots."""
    return "".join(
        f"class {module.path.replace('.', '__')}:\n"
        + "".join(f"    {line}\n" for line in [*stub_lines(module)] or ["..."])
        for module in public_modules(package)
    )


def stub_breaks(recorded, stub):
    old, new = (griffe.visit("record", Path("python.txt"), text) for text in (recorded, stub))
    return [
        f"{found.obj.path.removeprefix('record.')}: {found.kind.value}: {found.old_value}"
        for found in griffe.find_breaking_changes(old, new)
    ]


def public_objects(holder, path):
    for name, member in public_members(holder):
        yield f"{path}.{name}", member
        if member.is_class:
            yield from public_objects(member, f"{path}.{name}")


def bases_and_numbers(package):
    """griffe's comparison passes over a base that is exchanged, and over values."""
    for module in public_modules(package):
        for path, member in public_objects(module, module.path):
            if member.is_class:
                yield from (f"base {path}({base})" for base in bases(member))
            elif member.is_attribute and member.name.isupper() and str(member.value).isdigit():
                yield f"number {path} = {member.value}"


def choices(package):
    """The strings that an argument such as `route` accepts, by its annotation."""
    aliases = {
        name: str(member.value)
        for module in package.modules.values()
        for name, member in module.members.items()
        if not member.is_alias and member.is_attribute and "Literal[" in str(member.value)
    }
    return {
        f"choice {path}({parameter.name}={value})"
        for path, function in public_objects(package, package.name)
        if function.is_function
        for parameter in function.parameters
        for value in re.findall(
            r"'\w+'", re.sub(r"\w+", lambda m: aliases.get(m[0], m[0]), str(parameter.annotation))
        )
    }
