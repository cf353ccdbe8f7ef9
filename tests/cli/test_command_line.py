import os

import pytest


def test_version_and_help(kvferry):
    assert kvferry("--version").stdout == f"kvferry {kvferry.json('info')['version']}\n"
    assert "bench" in kvferry("--help").stdout
    for command in ("bench", "size", "simulate"):
        assert "llama-3.1-8b, llama-3.1-70b-tp8" in kvferry(command, "--help").stdout
    assert "--json" in kvferry("info", "-h").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "usage"),
        (["bnech"], "unknown command 'bnech'"),
        (["--jsno"], "unknown flag '--jsno'"),
        (["demo", "--tokens", "15"], "--tokens: '15' is not a whole number from 16"),
        (["demo", "--dir", "missing"], "'missing': No such file or directory"),
        (["info", "--jsno"], "unknown flag '--jsno'"),
        (["info", "a", "b"], "PATH is given twice"),
        (["info", "--cufile"], "--cufile needs a PATH"),
        (["info", "--json=maybe"], "--json: 'maybe' is not true or false"),
        (["store", "check", "."], "store: 'check' is not one of stat, verify"),
        (["store", "stat"], "store stat needs a directory"),
        (["bench", "gird"], "'gird' is not one of pin, grid"),
        (["bench", "--model", "deepseek-v3,gpt-5"], "--model: 'gpt-5' is not one of"),
        (["bench", "--route", "file"], "--route: 'file' is not one of auto, dma"),
        (["bench", "--request"], "--request needs a value"),
        (["bench", "--request", "--json"], "--request needs a value"),
        (["bench", "--request="], "--request needs a value"),
        (["bench", "--request", "0"], "--request: '0' is not between 1 B and 1 TiB"),
        (["bench", "--request", "99999999999999999999G"], "it is too large"),
        (["bench", "--model", "DeepSeek-V3.2"], "is not one of"),
        (["bench", "--model", "llama-3.1-70b-tp4"], "is not one of"),
        (["bench", "--dir", "s3://bucket"], "it is a URL"),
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


@pytest.mark.parametrize(
    "text", ["4 parsecs", "G", ".", "-4G", "1.5", "1,5G", "0x10", "4GG", "nan"]
)
def test_a_bad_size_is_named(kvferry, text):
    assert f"--pool: '{text}' is not a size" in kvferry("bench", "--pool", text, status=2).stderr


@pytest.mark.parametrize(
    "text",
    ["4MiB", "4m", "4 mb\r", "4Mi", "4096k", "4,194,304", "4194304 B", ".00390625G", "4.194304e6"],
)
def test_sizes_as_people_type_them(kvferry, text):
    run = kvferry.tiny_bench("h2h", "--page", "usual", f"--request={text}")
    assert run["request_bytes"] == 4 << 20


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (["meta-llama/Meta-Llama-3.1-8B-Instruct"], ["llama-3.1-8b"]),
        (["deepseek-ai/DeepSeek-V3, llama3.1_8b"], ["llama-3.1-8b", "deepseek-v3"]),
        (["/models/Qwen3-32B/,", "DeepSeek-V3-FP8"], ["deepseek-v3-fp8", "qwen3-32b-tp2"]),
        (['["Qwen/Qwen3-Next-80B-A3B-Instruct"]'], ["qwen3-next-80b"]),
    ],
)
def test_names_as_people_type_them(kvferry, typed, meant):
    flags = "--pool 16M --repeats=1.0 --page 1 --layout page_first --ids Sequential --device cuda:0"
    flags += " --no_baselines=yes --kv-type bfloat16 --request 1M"
    rows = kvferry.json("bench", "H2H", "--model", *typed, *flags.split())["rows"]
    assert [row["case"] for row in rows] == [f"{m} p1 page-first sequence h2h" for m in meant]
    assert not any(row["baselines"] for row in rows)


def test_a_path_that_no_shell_expanded(kvferry, tmp_path):
    for typed in ("~/cwd", "$HOME/cwd\n"):
        path = kvferry.json("info", typed, env={"HOME": str(tmp_path)})["path"]
        assert path["name"] == str(kvferry.folder)


def test_what_the_user_typed_is_printed_as_text(kvferry):
    typed, shown = "p\x1b[2J\nERROR é", r"p\x1b[2J\x0aERROR é"
    (kvferry.folder / typed).mkdir()
    assert shown in kvferry("info", typed).stdout
    assert shown in kvferry("store", "stat", typed, status=1).stderr
    assert shown in kvferry("bench", "--model", typed, status=2).stderr
    arguments = ["bench", "packed", "--pool", "16M", "--layers", "2", "--kv-sample", typed]
    assert shown in kvferry(*arguments, status=1).stderr


def test_info_says_why_a_route_is_missing(kvferry):
    routes = kvferry.json("info")["routes"]
    assert [name for name in routes if routes[name]["available"]] == ["cpu", "file"]
    assert "CUDA" in routes["dma"]["why_not"]
    assert kvferry("info").stdout.count(routes["dma"]["why_not"]) == 1


def test_info_lists_the_devices(kvferry):
    info = kvferry.json("info", gpu=True)
    assert info["routes"]["dma"] == {"available": True, "why_not": None}
    assert info["hardware"]["devices"][0]["name"] in kvferry("info", gpu=True).stdout


def test_info_offers_kernels_only_if_they_load(kvferry):
    def kernel_route(**settings):
        env = {f"KVF_FAKE_{name}": value for name, value in settings.items()}
        return kvferry.json("info", gpu=True, env=env)["routes"]["kernel"]

    assert kernel_route(VERSION="12000")["available"]
    assert "NO_BINARY_FOR_GPU" in kernel_route(ARCHITECTURE="75")["why_not"]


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
