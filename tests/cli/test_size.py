"""kvferry size."""

import json

import pytest

import kvferry as library

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "hidden_size": 4096,
    "torch_dtype": "bfloat16",
}
DEEPSEEK = LLAMA | {"model_type": "deepseek_v3", "num_hidden_layers": 61}
DEEPSEEK |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
SPARSE = DEEPSEEK | {"model_type": "deepseek_v32", "index_head_dim": 128}
QWEN_NEXT = LLAMA | {
    "model_type": "qwen3_next",
    "num_hidden_layers": 48,
    "num_key_value_heads": 2,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
GEMMA = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {"model_type": "gemma3_text", "num_hidden_layers": 34, "sliding_window": 1024},
    "vision_config": {"num_hidden_layers": 27},
}


@pytest.fixture
def size(kvferry):
    def run(config, *flags, status=0):
        text = config if isinstance(config, str) else json.dumps(config)
        (kvferry.folder / "config.json").write_text(text)
        done = kvferry("size", ".", "--json", *flags, status=status)
        return json.loads(done.stdout) if status == 0 else done.stderr

    return run


def token_bytes(result):
    return [part["token_bytes"] for part in result["parts"] if "token_bytes" in part]


@pytest.mark.parametrize(("kv_type", "value_bytes"), [("bf16", 2), ("fp16", 2), ("fp8", 1)])
def test_the_tokens_are_those_that_a_store_holds(size, kv_type, value_bytes):
    (row,) = size(LLAMA, "--memory", "64MiB", "--kv-type", kv_type)["rows"]
    assert row["raw_tokens"] == 1024 // value_bytes
    like = [16 * 1024 * value_bytes] * 64
    with (
        library.Context(accelerator="none") as ctx,
        library.Store(ctx, like=like, namespace="", packed=kv_type, host_bytes="64MiB") as store,
    ):
        # A store keeps room for one block's tails.
        assert row["packed_tokens"] // 16 - store.counters()["host_capacity"] in (0, 1)


@pytest.mark.parametrize(
    ("config", "kv_type", "presets"),
    [
        (LLAMA, "auto", ["meta-llama/Llama-3.1-8B-Instruct"]),
        (LLAMA | {"num_hidden_layers": 80}, "torch.float8_e4m3fn", ["llama-3.1-70b"]),
        (
            LLAMA | {"num_hidden_layers": 80, "num_key_value_heads": 1},
            "auto",
            ["Llama-3.1-70B-TP8"],
        ),
        (DEEPSEEK, "auto", ["deepseek-v3"]),
        (SPARSE, "fp8", ["deepseek-v3-fp8", "dsa-indexer"]),
        (QWEN_NEXT, "float32", ["qwen3-next-80b"]),
    ],
)
def test_a_config_agrees_with_its_preset(kvferry, size, config, kv_type, presets):
    results = [kvferry.json("size", preset, "--kv-type", kv_type) for preset in presets]
    assert token_bytes(size(config, "--kv-type", kv_type)) == [token_bytes(r)[0] for r in results]


@pytest.mark.parametrize("config", [LLAMA, SPARSE, QWEN_NEXT, GEMMA], ids=lambda c: c["model_type"])
@pytest.mark.parametrize("model", [".", "config.json"])
def test_simulate_holds_as_many_blocks_as_size_counts(kvferry, size, config, model):
    """LRU hits a loop of blocks only if all of them fit."""
    flags = ["--memory=4GiB", "--block-tokens=512"]
    (row,) = size(config, *flags)["rows"]
    for encoding in ("raw", "packed"):
        fitting = row[f"{encoding}_tokens"] // 512
        for count, rate in ((fitting - 1, 0.5), (fitting + 2, 0)):
            loop = "".join(f'{{"hash_ids": [{i}]}}\n' for i in range(count))
            (kvferry.folder / "trace").write_text(2 * loop)
            (found,) = kvferry.json("simulate", "trace", "--model", model, *flags)["rows"]
            assert found["raw_blocks"] == row["raw_tokens"] // 512
            assert found[f"{encoding}_lru"] == rate


def test_a_prompt_needs_only_its_last_window(kvferry, size):
    result = size(GEMMA, "--memory", "1TiB", "--prompt-tokens", "8192")
    assert token_bytes(result) == [5 * 4096, 29 * 4096]
    assert result["rows"][0]["raw_tokens"] == 2**40 // (34 * 4096 * 16) * 16
    assert result["rows"][0]["raw_prompts"] == 2**40 // ((5 * 8192 + 29 * 1024) * 4096)
    text = kvferry("size", "config.json", "--memory", "1TiB").stdout
    assert "29 layers, bf16, 116 KiB a token, of which a hit needs the last 1024" in text
    assert f" {result['rows'][0]['packed_tokens']:,} " in text


def test_a_hybrid_has_long_blocks_and_a_prompt_needs_one_state(size):
    result = size(QWEN_NEXT, "--memory", "1TiB", "--prompt-tokens", "5440")
    state = 36 * 2 * (3 * 8192 + 32 * 128 * 128)
    assert result["block_tokens"] == 544
    assert result["rows"][0]["raw_tokens"] == 2**40 // (544 * 24576 + state) * 544
    assert result["rows"][0]["raw_prompts"] == 2**40 // (5440 * 24576 + state)
    wide = size(QWEN_NEXT | {"mamba_ssm_dtype": "float32"}, "--kv-type", "fp8")
    assert [part["type"] for part in wide["parts"]] == ["fp8", "bf16", "fp32"]


@pytest.mark.parametrize("name", ["indexed_attention", "deepseek_sparse_attention"])
def test_sparse_layers_under_the_name_of_each_release_of_transformers(size, name):
    named = SPARSE | {"layer_types": [name] * SPARSE["num_hidden_layers"]}
    assert size(named)["parts"] == size(SPARSE)["parts"]


def test_a_config_as_people_save_it(size):
    odd = LLAMA | {"num_hidden_layers": 32.0, "hidden_size": "4096", "head_dim": None}
    odd |= {"time_step_limit": [0, float("inf")], "torch_dtype": "torch.bfloat16"}
    assert size("\ufeff" + json.dumps(odd, indent=1).replace("\n", "\r\n")) == size(LLAMA)
    assert size(LLAMA | {"model_type": "new"}, "--model-type", "llama") == size(LLAMA)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("", "it is not JSON"),
        ('{"model_type": "llama"', "it is not JSON"),
        ("[1]", "it is not one JSON object"),
        (json.dumps(LLAMA) * 2, "it is not one JSON object"),
        ({}, "its model_type is missing"),
        (LLAMA | {"model_type": "new\x1b"}, r"is new\x1b, whose cache is not known"),
        (LLAMA | {"torch_dtype": "float32"}, "its dtype is float32, so the engine chooses"),
        (LLAMA | {"torch_dtype": None}, "its dtype is missing"),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "give --kv-type"),
        (LLAMA | {"hidden_size": None}, "hidden_size is missing"),
        (LLAMA | {"num_key_value_heads": [8, 4]}, "num_key_value_heads is [ 8, 4 ]"),
        (LLAMA | {"num_attention_heads": 0}, "num_attention_heads is 0"),
        (LLAMA | {"num_hidden_layers": -1}, "num_hidden_layers is -1"),
        (LLAMA | {"num_hidden_layers": 5000}, "the limit is 4096"),
        (LLAMA | {"head_dim": 2**24, "num_key_value_heads": 2**24}, "with blocks of 16 tokens"),
        (LLAMA | {"layer_types": ["full_attention"]}, "32 layers, and lists the types of 1"),
        (LLAMA | {"layer_types": ["mamba"] * 32}, 'type "mamba" in a llama model is not known'),
        (LLAMA | {"layer_types": [None] * 32}, "type null in a llama model"),
        (LLAMA | {"kv_lora_rank": 512}, "it sets kv_lora_rank"),
        (LLAMA | {"num_kv_shared_layers": 10}, "it sets num_kv_shared_layers"),
        (LLAMA | {"model_type": "granitemoehybrid"}, "it lacks layer_types"),
        (LLAMA | {"model_type": "nemotron_h", "hybrid_override_pattern": "M*"}, "for each layer"),
    ],
)
def test_a_doubtful_config_is_refused_with_the_reason(size, config, message):
    assert message in size(config, status=1)


def test_a_missing_model_is_named(kvferry):
    assert "size needs a model" in kvferry("size", status=2).stderr
    assert "'org/new' is no file or folder" in kvferry("size", "org/new", status=1).stderr
    assert "./config.json: No such file" in kvferry("size", ".", status=1).stderr
    assert "is in FP8" in kvferry("size", "deepseek-v3-fp8", "--kv-type=bf16", status=2).stderr
