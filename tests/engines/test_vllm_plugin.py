import pytest

from checks import check_inside, run_inside
from released import VLLM


def test_the_general_plugin_copies_for_the_simple_offload():
    check_inside([VLLM], "inside_vllm_plugin.py", VLLM_PLUGINS="kvferry")


def test_the_drop_ins_are_off_unless_listed():
    script = """
import os
os.environ.pop("VLLM_PLUGINS", None)
from vllm import _custom_ops, plugins
assert "kvferry" in plugins.load_plugins_by_group("vllm.general_plugins")
plugins.load_general_plugins()
print("from", _custom_ops.swap_blocks_batch.__module__)
"""
    assert "from vllm._custom_ops" in run_inside([VLLM], "-c", script)


def test_the_ascend_plugin_copies_for_its_back_end():
    check_inside([VLLM, "vllm-ascend==0.23.0"], "inside_ascend.py", VLLM_PLUGINS="kvferry_ascend")


@pytest.mark.parametrize("version", ["0.23.0", "0.35.0rc1"])
def test_the_ascend_operator_takes_the_arguments_of_its_schema(version):
    script = r"""
import importlib.metadata, inspect, re
from kvferry.compat.vllm_ascend import swap_blocks_batch

library = next(f for f in importlib.metadata.files("vllm-ascend") if "ascend_C." in f.name)
schema = re.search(rb"\0swap_blocks_batch\((.*?)\)", library.read_binary())[1].decode()
names = [re.split("[ =]", argument)[1] for argument in schema.split(", ")]
assert names == list(inspect.signature(swap_blocks_batch).parameters)[: len(names)]
print(names)
"""
    assert "'direction'" in run_inside([f"vllm-ascend=={version}"], "-c", script)
