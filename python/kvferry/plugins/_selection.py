"""Whether the user has selected a plug-in."""

import os


def is_selected(name: str, variable: str) -> bool:
    """SGLang and vLLM run all installed plug-ins unless a variable lists some. Ours need that."""
    return name in map(str.strip, os.environ.get(variable, "").split(","))
