"""The models that the benchmark serves: real ones by name, or real shapes with random weights."""

import json
from dataclasses import dataclass
from pathlib import Path

from transformers import AutoConfig

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "llama-3.1-8b": (32, 4096, 14336, 32, 8, 128256),
    # One of eight ranks, without the all-reduce.
    "llama-3.1-70b-tp8": (80, 8192, 28672 // 8, 64 // 8, 1, 128256 // 8),
}


@dataclass(frozen=True)
class Model:
    name: str
    source: str
    random_weights: bool
    token_bytes: int  # of 16-bit KV
    vocabulary: int


def find_model(name: str, scratch: Path) -> Model:
    source = name
    if name in SHAPES:
        folder = scratch / name
        folder.mkdir()
        sizes = dict(zip(_SIZES, SHAPES[name], strict=True))
        (folder / "config.json").write_text(json.dumps(_LLAMA | sizes))
        source = str(folder)
    config = AutoConfig.from_pretrained(source).get_text_config()
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    token_bytes = config.num_hidden_layers * 2 * heads * width * 2
    return Model(name, source, name in SHAPES, token_bytes, config.vocab_size)
