"""Offload the KV of a long prompt, wipe it, restore it, and continue with identical logits.

The prompt is restored twice, each time into other blocks: from host memory, and from a file in a
new process. With --packed, both hold it packed. Needs torch and transformers. Uses the GPU
if there is one.
"""

import argparse
import hashlib
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import kvferry

BLOCK_TOKENS = 16
NEW_TOKENS = 12
QUESTION = "\nThe name of the ferry is"


class Engine:
    """A model and its paged cache: K and V of each layer, as [block, token, head, channel]."""

    def __init__(self, name: str, blocks: int, packed: bool) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        dtype = torch.bfloat16 if self.device == "cuda" or packed else torch.float32
        self.packing: Literal["bf16"] | None = "bf16" if packed else None
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(self.device)
        config = self.model.config
        shape = (blocks, BLOCK_TOKENS, config.num_key_value_heads, config.head_dim)
        self.planes = [
            torch.zeros(shape, dtype=dtype, device=self.device)
            for _ in range(2 * config.num_hidden_layers)
        ]

    def encode(self, text: str) -> torch.Tensor:
        tokens = self.tokenizer.encode(text, add_special_tokens=False)
        return torch.tensor([tokens], device=self.device)

    def forward(self, tokens: torch.Tensor, past: Any) -> torch.Tensor:
        """The last token's logits. The cache is positional, as its keyword differs by version."""
        return self.model(tokens, None, None, past, logits_to_keep=1).logits

    def prompt(self, blocks: int) -> torch.Tensor:
        count = blocks * BLOCK_TOKENS
        log = "".join(f" On day {i} she carried {i * 37 % 90} people." for i in range(count // 8))
        return self.encode("The name of the ferry is Marigold." + log)[:, :count]

    def prefill(self, blocks: list[int]) -> Any:
        """Compute a prompt that fills the blocks. Returns the model's own, unpaged cache."""
        past = DynamicCache()
        self.forward(self.prompt(len(blocks)), past)
        states = [state for layer in past.layers for state in (layer.keys, layer.values)]
        for plane, state in zip(self.planes, states, strict=True):
            plane[blocks] = state[0].transpose(0, 1).unflatten(0, (-1, BLOCK_TOKENS))
        return past

    def gather(self, blocks: list[int]) -> Any:
        states = [plane[blocks].flatten(0, 1).transpose(0, 1)[None] for plane in self.planes]
        past = DynamicCache()
        for layer in range(len(states) // 2):
            past.update(states[2 * layer], states[2 * layer + 1], layer)
        return past

    def answer(self, past: Any) -> tuple[str, str]:
        """The greedy continuation, and a hash of every bit of its logits."""
        tokens, chosen, digest = self.encode(QUESTION), [], hashlib.sha256()
        for _ in range(NEW_TOKENS):
            logits = self.forward(tokens, past)
            digest.update(logits.float().cpu().numpy().tobytes())
            tokens = logits.argmax(-1)
            chosen.append(tokens.item())
        return self.tokenizer.decode(chosen), digest.hexdigest()

    def compare(self, label: str, blocks: list[int], expected: str) -> bool:
        text, digest = self.answer(self.gather(blocks))
        print(f"{label}: {text!r}, logits {'identical' if digest == expected else 'differ'}")
        return digest == expected


def finish(label: str, start: float, ticket: kvferry.Ticket) -> None:
    ticket.wait()
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"{label}: {ticket.bytes / 2**20:.1f} MiB in {milliseconds:.1f} ms, {ticket.route} route")


def offload(model: str, packed: bool, count: int, folder: Path) -> bool:
    engine = Engine(model, 2 * count, packed)
    shuffled = torch.randperm(2 * count).tolist()
    first, second, slots = shuffled[:count], shuffled[count:], range(count)
    text, digest = engine.answer(engine.prefill(first))
    print(f"computed {count * BLOCK_TOKENS} tokens on the {engine.device}: {text!r}")

    with kvferry.Context() as ctx:
        cache = ctx.pool(engine.planes)
        host = ctx.host_pool(like=cache, items=count, packed=engine.packing)
        finish("to host memory", time.perf_counter(), ctx.copy(host, slots, cache, first))

        for plane in engine.planes:
            plane.zero_()
        wiped_differs = not engine.compare("wiped", first, digest)

        finish("from host memory", time.perf_counter(), ctx.copy(cache, second, host, slots))
        restored = engine.compare("restored from host memory", second, digest)

        disk = ctx.file_pool(folder / "kv.bin", like=cache, items=count, packed=engine.packing)
        finish("to disk", time.perf_counter(), ctx.copy(disk, slots, host, slots, durable=True))
    (folder / "prompt.json").write_text(json.dumps({"blocks": count, "logits": digest}))
    return wiped_differs and restored


def restore(model: str, packed: bool, folder: Path) -> bool:
    saved = json.loads((folder / "prompt.json").read_text())
    count = saved["blocks"]
    engine = Engine(model, 2 * count, packed)
    blocks = torch.randperm(2 * count).tolist()[:count]
    with kvferry.Context() as ctx:
        cache = ctx.pool(engine.planes)
        disk = ctx.file_pool(
            folder / "kv.bin", like=cache, items=count, read_only=True, packed=engine.packing
        )
        finish("from disk", time.perf_counter(), ctx.copy(cache, blocks, disk, range(count)))
    return engine.compare("restored from disk in a new process", blocks, saved["logits"])


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--tokens", type=int, default=2048, help="the length of the prompt")
    parser.add_argument("--packed", action="store_true", help="use packed pools, in bf16")
    parser.add_argument("--restore", type=Path, help="be the second process, and read this folder")
    options = parser.parse_args(arguments)
    if options.tokens < BLOCK_TOKENS:
        parser.error(f"--tokens must be at least {BLOCK_TOKENS}")

    with torch.inference_mode():
        if options.restore:
            return 0 if restore(options.model, options.packed, options.restore) else 1
        with tempfile.TemporaryDirectory() as folder:
            count = options.tokens // BLOCK_TOKENS
            if not offload(options.model, options.packed, count, Path(folder)):
                return 1
            sys.stdout.flush()
            command = [sys.executable, __file__, *arguments, "--restore", folder]
            return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
