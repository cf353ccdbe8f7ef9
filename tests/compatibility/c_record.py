"""What a C program relies on: the shared library's ABI, and the names in the public headers."""

import re
import subprocess
import tempfile
from pathlib import Path
from xml.etree import ElementTree


def output(*command, **how):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, **how).stdout


def as_text(corpus):
    return ElementTree.tostring(corpus, "unicode").replace('"', "'") + "\n"  # as abidw quotes


def read_abi(library, headers):
    """libabigail's description, with no private type and nothing of the machine."""
    public = ["--headers-dir", headers, "--drop-private-types", "--exported-interfaces-only"]
    portable = ["--no-corpus-path", "--no-comp-dir-path", "--no-show-locs", "--short-locs"]
    portable += ["--no-architecture", "--no-elf-needed", "--type-id-style", "hash"]
    abi = output("abidw", *public, *portable, library)
    assert "<function-decl" in abi, f"{library} has no debug information"
    corpus = ElementTree.fromstring(abi)
    # A parameter's own const belongs to the function's body.
    plain = {one.get("id"): one.get("type-id") for one in corpus.iter("qualified-type-def")}
    for parameter in corpus.iterfind(".//parameter[@type-id]"):
        parameter.set("type-id", plain.get(parameter.get("type-id"), parameter.get("type-id")))
    return as_text(corpus)


def without_additions(abi, recorded):
    """Drops new enumerators, and cuts each descriptor back to the size that an old program passes.

    abidiff's own rule for fields at the end would also hide any other change to the same struct.
    """
    old, new = ElementTree.fromstring(recorded), ElementTree.fromstring(abi)
    known = {enumerator.get("name") for enumerator in old.iter("enumerator")}
    for enum in new.iter("enum-decl"):
        for enumerator in enum.findall("enumerator"):
            if enumerator.get("name") not in known:
                enum.remove(enumerator)
    sizes = {
        struct.get("name"): int(struct.get("size-in-bits"))
        for struct in old.iter("class-decl")
        if struct.find("data-member[1]/var-decl[@name='size']") is not None
    }
    for struct in new.iter("class-decl"):
        size = sizes.get(struct.get("name"))
        if size is not None and int(struct.get("size-in-bits", 0)) > size:
            struct.set("size-in-bits", str(size))
            for member in struct.findall("data-member"):
                if int(member.get("layout-offset-in-bits")) >= size:
                    struct.remove(member)
    return as_text(new)


def abi_breaks(recorded, abi):
    with tempfile.TemporaryDirectory() as scratch:
        old, new = Path(scratch, "old.abi"), Path(scratch, "new.abi")
        old.write_text(recorded)
        new.write_text(without_additions(abi, recorded))
        # What abidiff calls harmless includes a uint32_t that becomes a float.
        command = ["abidiff", "--harmless", "--no-default-suppression", "--no-added-syms", old, new]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    return [result.stdout + result.stderr] if result.returncode else []


def header_names(headers):
    """Covers what no exported symbol does: macros, flags, and what only a compiler looks up."""
    includes = "".join(f'#include "{header}"\n' for header in sorted(headers.glob("*.h")))
    source = output("cc", "-E", "-dD", "-P", "-", input=includes)
    constants = set(re.findall(r"\bKVF_\w+", source))
    prints = "".join(
        f'printf("constant {name} = %lld\\n", (long long)({name}));\n'
        for name in constants - {"KVF_VERSION"}
    )
    with tempfile.TemporaryDirectory() as scratch:
        program = f"#include <stdio.h>\n{includes}int main(void) {{\n{prints}}}\n"
        output("cc", "-x", "c", "-", "-o", Path(scratch, "constants"), input=program)
        values = output(Path(scratch, "constants")).splitlines()
    return {
        *values,
        *(f"macro {name}" for name in constants & {"KVF_VERSION"}),
        *(f"header {header.name}" for header in headers.glob("*.h")),
        *(f"declaration {name}" for name in re.findall(r"\bkvf_\w+", source)),
    }
