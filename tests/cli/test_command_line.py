import os

import pytest


def test_version_and_help(kvferry):
    assert kvferry("--version").stdout == f"kvferry {kvferry.json('info')['version']}\n"
    assert "bench" in kvferry("--help").stdout
    assert "llama-3.1-8b" in kvferry("bench", "--help").stdout
    assert "--json" in kvferry("info", "-h").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["bnech"], "unknown command 'bnech'"),
        (["--jsno"], "unknown flag '--jsno'"),
        (["info", "--jsno"], "unknown flag '--jsno'"),
        (["info", "a", "b"], "PATH is given twice"),
        (["info", "--cufile"], "--cufile needs a PATH"),
        (["info", "--json=1"], "--json takes no value"),
        (["store", "check", "."], "store: 'check' is not one of stat, verify"),
        (["store", "stat"], "store stat needs a directory"),
        (["bench", "gird"], "'gird' is not one of pin, grid"),
        (["bench", "--model", "deepseek-v3,gpt-5"], "--model: 'gpt-5' is not one of"),
        (["bench", "--route", "file"], "--route: 'file' is not one of auto, dma"),
        (["bench", "--request"], "--request needs a value"),
        (["bench", "--request", "--json"], "--request needs a value"),
        (["bench", "--request="], "--request needs a value"),
        (["bench", "--request", "0"], "--request: '0' is not between 1 B and 1 TiB"),
        (["bench", "--request", "99999999999999999999G"], "is not between"),
        (["bench", "--pool", "4M", "--request", "3M"], "--request: 3 MiB is more than half"),
        (["bench", "--pool", "1T"], "--pool: 1 TiB is more than"),
        (["bench", "--repeats", "0"], "--repeats: '0' is not a whole number from 1 to 99"),
        (["bench", "--layers", "-1"], "--layers: '-1' is not a whole number"),
        (["bench", "--heads", "8x"], "--heads: '8x' is not a whole number"),
        (["bench", "--device", "9"], "--device: there is no GPU 9"),
        (["bench", "--dir", "missing"], "'missing': No such file or directory"),
        (["bench", "--dir", os.devnull], "Not a directory"),
        (["bench", "--fio", "missing"], "--fio: cannot run 'missing'"),
    ],
)
def test_a_mistake_is_named(kvferry, arguments, message):
    done = kvferry(*arguments, status=2)
    assert message in done.stderr
    assert done.stdout == ""


@pytest.mark.parametrize("text", ["4 parsecs", "G", ".", "-4G", "1.5", "1e3", "0x10", "4GG", "nan"])
def test_a_bad_size_is_named(kvferry, text):
    assert f"--pool: '{text}' is not a size" in kvferry("bench", "--pool", text, status=2).stderr


@pytest.mark.parametrize(
    "text", ["4MiB", "4M", "4m", "4 mb", "4Mi", "4096k", "4194304", "4194304 B", ".00390625G"]
)
def test_sizes_as_people_type_them(kvferry, text):
    assert kvferry.json("bench", "grid", f"--request={text}")["request_bytes"] == 4 << 20


def test_info_says_why_a_route_is_missing(kvferry):
    routes = kvferry.json("info")["routes"]
    assert [name for name in routes if routes[name]["available"]] == ["cpu", "file"]
    assert "CUDA" in routes["dma"]["why_not"]
    assert routes["dma"]["why_not"] in kvferry("info").stdout


def test_info_lists_the_devices(kvferry):
    info = kvferry.json("info", gpu=True)
    assert info["routes"]["dma"] == {"available": True, "why_not": None}
    assert info["hardware"]["devices"][0]["name"] in kvferry("info", gpu=True).stdout


def test_ascend_is_listed_and_only_the_host_is_measured(kvferry):
    info = kvferry.json("info", gpu="fake_ascend")
    assert info["hardware"]["accelerator"] == "ascend"
    available = [name for name, route in info["routes"].items() if route["available"]]
    assert available == ["dma", "cpu", "file"]
    assert "NPU 1: Fake Ascend" in kvferry("info", gpu="fake_ascend").stdout
    assert "written for CUDA" in str(kvferry.tiny_bench(gpu="fake_ascend"))


def test_info_probes_a_path_of_any_name_and_leaves_nothing(kvferry):
    name = 'a "b"\\\né'
    folder = kvferry.folder / os.fsdecode(name.encode() + b"\xff")
    folder.mkdir()
    path = kvferry.json("info", folder.name)["path"]
    assert path["name"] == name + "\ufffd"
    assert path["free_bytes"] > 0
    assert path["supports"]["direct_io"]["available"] == (path["direct_alignment"] > 0)
    assert not list(folder.iterdir())


def test_cufile_is_asked_only_by_its_flag(kvferry):
    assert "cufile" not in kvferry.json("info", ".", gpu=True)["path"]["supports"]
    assert kvferry.json("info", ".", "--cufile", gpu=True)["path"]["supports"]["cufile"][
        "available"
    ]
    assert "no accelerator" in kvferry("info", ".", "--cufile").stdout


def test_info_names_a_missing_path(kvferry):
    assert "no/such" in kvferry("info", "no/such/folder", status=1).stderr


def test_output_that_is_lost_is_an_error(kvferry):
    with open("/dev/full", "w") as full:
        assert "could not be written" in kvferry("info", stdout=full, status=1).stderr
