"""The Python example, the submit benchmark and the snippets of the manual."""

import json
import re
import runpy

import pytest
import torch

from support import ROOT, run_python

EXAMPLE = ROOT / "examples" / "offload_prompt.py"


def check_example(output, device):
    assert f"tokens on the {device}" in output
    assert re.search(r"wiped: .* logits differ", output)
    assert re.search(r"restored from host memory: .* logits identical", output)
    assert re.search(r"restored from disk in a new process: .* logits identical", output)


@pytest.mark.real_model
@pytest.mark.parametrize("flags", [["--tokens", 1024], ["--tokens", 128, "--packed"]])
def test_the_example_with_the_real_model(flags):
    output = run_python(EXAMPLE, *flags).stdout
    check_example(output, "cuda" if torch.cuda.is_available() else "cpu")


def save_random_llama(folder):
    """With the cache of SmolLM2-135M, for machines that cannot download it."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    config = LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=192,
        intermediate_size=64,
        num_hidden_layers=30,
        num_attention_heads=3,
        num_key_value_heads=3,
        max_position_embeddings=4096,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(folder)


@pytest.mark.parametrize(
    ("device", "packed"),
    [
        ("cpu", False),
        *(pytest.param("cuda", packed, marks=pytest.mark.gpu) for packed in (False, True)),
    ],
)
def test_the_example_with_a_small_llama_of_random_weights(tmp_path, capfd, device, packed):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example takes the GPU where there is one")
    save_random_llama(tmp_path)
    arguments = ["--model", str(tmp_path), "--tokens", "2048" if device == "cuda" else "256"]
    arguments += ["--packed"] if packed else []
    assert runpy.run_path(str(EXAMPLE))["main"](arguments) == 0
    check_example(capfd.readouterr().out, device)


def test_the_submit_benchmark_runs():
    result = run_python(ROOT / "bench" / "python_submit.py", "--rounds", 1, "--json")
    times = json.loads(result.stdout)["microseconds"]
    assert len(times) == 4
    assert all(time > 0 for time in times.values())


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_snippets_of_the_manual_run(tmp_path, monkeypatch, page):
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)
    assert snippets
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets), {})
