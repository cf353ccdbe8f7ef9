"""Importing this makes sgl_kernel importable without its __init__, which needs a GPU."""

import importlib.util
import sys

sys.modules["sgl_kernel"] = importlib.util.module_from_spec(importlib.util.find_spec("sgl_kernel"))
