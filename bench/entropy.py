"""Measure the exponent entropy of real K and V, and what the packed format makes of it.

Prints Markdown tables. With --sample it also writes the first model's KV, for `kvferry bench`.
Needs torch and transformers.
"""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "EleutherAI/pythia-160m",
    "openai-community/gpt2",
]
BLOCK_VALUES = 4096
HEAD_EXPONENT_BITS = 3.25
SAMPLE_TOKENS = 512
PAGE_VALUES = 16384
RANKS = torch.arange(256)
# Bits for the exponent of each rank. What a code leaves out costs an index and the exponent too.
CODES = {
    "4 bits": torch.where(RANKS < 16, 4, 28),
    "3, then 4": torch.where(RANKS < 7, 3, torch.where(RANKS < 23, 7, 31)),
    "2, 2, then 4": torch.tensor([2] * 3 + [4] * 3 + [8] * 16 + [32] * 234),
    "Rice": torch.where(RANKS < 16, 2 + RANKS // 2, 26),
}


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    exponent_bits: int

    @property
    def bits(self) -> int:
        return 8 * int(self.dtype.itemsize)

    @property
    def plain_bits(self) -> int:
        return self.bits - self.exponent_bits

    def exponents(self, values: torch.Tensor) -> torch.Tensor:
        integers = values.to(self.dtype).view(torch.int16 if self.bits == 16 else torch.int8)
        return (integers.long() >> (self.plain_bits - 1)) % 2**self.exponent_bits


FORMATS = {
    "bf16": Format(torch.bfloat16, 8),
    "fp16": Format(torch.float16, 5),
    "fp8": Format(torch.float8_e4m3fn, 4),
}


def compute_kv(name: str, text: str, tokens: int) -> torch.Tensor:
    """K and V of each layer in turn, as float32 [plane, token, channel]."""
    ids = AutoTokenizer.from_pretrained(name).encode(text, truncation=True, max_length=tokens)
    if len(ids) < tokens:
        sys.exit(f"the text has {len(ids)} tokens for {name}, and --tokens asks for {tokens}")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    past = model(torch.tensor([ids]), logits_to_keep=1).past_key_values
    states = [state[0] for layer in past.layers for state in (layer.keys, layer.values)]
    return torch.stack([state.transpose(0, 1).flatten(1) for state in states])


def write_sample(kv: torch.Tensor, form: Format, path: Path) -> None:
    """In the order of a pool: a page of every plane in turn, and then the next pages."""
    pages = kv[:, :SAMPLE_TOKENS].flatten(1).unfold(1, PAGE_VALUES, PAGE_VALUES).transpose(0, 1)
    pages.to(form.dtype).contiguous().view(torch.uint8).numpy().tofile(path)


def count(rows: torch.Tensor) -> torch.Tensor:
    counts = torch.zeros(*rows.shape[:-1], len(RANKS), dtype=torch.long)
    return counts.scatter_add_(-1, rows, torch.ones_like(rows))


def entropy(rows: torch.Tensor) -> torch.Tensor:
    """In bits, of each row."""
    return torch.special.entr(count(rows) / rows.shape[-1]).sum(-1) / torch.tensor(2.0).log()


def coded_bits(exponents: torch.Tensor, code: str) -> torch.Tensor:
    """Bits that a code spends on the exponents of each block, ranked block by block."""
    blocks = exponents.flatten().unfold(0, BLOCK_VALUES, BLOCK_VALUES)
    return count(blocks).sort(descending=True).values @ CODES[code]


def describe_entropy(exponents: torch.Tensor) -> list[str]:
    by_layer = entropy(exponents.flatten(1))
    by_channel = torch.stack([entropy(plane.T).mean() for plane in exponents])
    return [
        f"{by_layer.mean():.2f}",
        f"{by_layer.min():.2f} to {by_layer.max():.2f}",
        f"{by_channel.mean():.2f}",
    ]


def describe_packing(kv: torch.Tensor, form: Format) -> list[str]:
    """The best ratio for a code of exponents by layer, the format's, and blocks with a tail."""
    exponents = form.exponents(kv)
    bound = form.bits / (form.plain_bits + entropy(exponents.flatten(1)).mean())
    raw = BLOCK_VALUES * form.bits // 8
    head = int(BLOCK_VALUES * (form.plain_bits + HEAD_EXPONENT_BITS)) // 8
    stream = 24 + (BLOCK_VALUES * form.plain_bits + coded_bits(exponents, "Rice")) / 8
    moved = (stream.clamp(head, 8 + raw) / 16).ceil() * 16
    return [f"{bound:.3f}", f"{raw / moved.mean():.3f}", f"{(moved > head).float().mean():.1%}"]


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(row), "|")
    print()


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="names or folders")
    parser.add_argument("--text", type=Path, help="default: the Python language reference")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--sample", type=Path, help=f"write the KV of {SAMPLE_TOKENS} tokens here")
    parser.add_argument("--sample-type", choices=FORMATS, default="bf16")
    options = parser.parse_args(arguments)
    if options.tokens < SAMPLE_TOKENS:
        parser.error(f"--tokens must be at least {SAMPLE_TOKENS}")
    text = options.text.read_text() if options.text else " ".join(topics["types"].split())

    entropies, codes, ratios = [], [], []
    for index, model in enumerate(options.models):
        with torch.inference_mode():
            kv = compute_kv(model, text, options.tokens)
        if options.sample and index == 0:
            write_sample(kv, FORMATS[options.sample_type], options.sample)
        name, exponents = Path(model).name, FORMATS["bf16"].exponents(kv)
        entropies += [[name, "KV"[i], *describe_entropy(exponents[i::2])] for i in range(2)]
        bits = (coded_bits(exponents, code).float().mean() / BLOCK_VALUES for code in CODES)
        codes.append([name, *(f"{each:.2f}" for each in bits)])
        ratios += [[name, label, *describe_packing(kv, form)] for label, form in FORMATS.items()]

    print_table(["model", "plane", "bits by layer", "range", "bits by channel"], entropies)
    print_table(["model", *CODES], codes)
    print_table(["model", "type", "bound", "ratio", "blocks with a tail"], ratios)


if __name__ == "__main__":
    main(sys.argv[1:])
