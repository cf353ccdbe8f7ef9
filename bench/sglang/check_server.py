"""Check in whole SGLang servers that a restore through KvferryLinker changes no answer.

Two servers share a daemon. Their small model has seeded weights, since with SGLang's dummy weights
an answer hardly depends on the cache. Other flags go to the servers.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from launch import daemon, linker_config

PAGE, VOCABULARY = 64, 1000
# No proxy, which the environment may name, stands between this and its own servers.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Answer(NamedTuple):
    cached: int
    tokens: list[Any]  # each with its log-probability


def _write_model(folder: Path) -> None:
    """Granite is like Llama, whose layers in SGLang would need CUTLASS."""
    torch.manual_seed(0)
    config = transformers.GraniteConfig(
        vocab_size=VOCABULARY,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=4,
        num_attention_heads=4,
        max_position_embeddings=1 << 16,
        initializer_range=0.05,
        attention_multiplier=128**-0.5,
    )
    transformers.GraniteForCausalLM(config).bfloat16().save_pretrained(folder)


def _prompt(seed: int, tokens: int) -> list[int]:
    return random.Random(seed).choices(range(10, VOCABULARY), k=tokens + 1)


class Server(NamedTuple):
    process: "subprocess.Popen[bytes]"
    url: str

    def wait(self, deadline: float) -> None:
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), _OPENER.open(f"{self.url}/model_info", timeout=5):
                return
            time.sleep(0.2)
        raise RuntimeError("a server did not start")

    def ask(self, prompt: list[int]) -> Answer:
        sampling = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
        body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True}
        request = urllib.request.Request(
            f"{self.url}/generate", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        with _OPENER.open(request, timeout=300) as reply:
            info = json.load(reply)["meta_info"]
        return Answer(info["cached_tokens"], info["output_token_logprobs"])


@contextlib.contextmanager
def _server(folder: Path, tokens: int, mode: str, flags: Sequence[str]) -> Iterator[Server]:
    config = json.dumps(linker_config(folder / "socket", mode))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        *(sys.executable, "-m", "sglang.launch_server", f"--model-path={folder / 'model'}"),
        *("--host=127.0.0.1", f"--port={port}", "--skip-tokenizer-init", "--skip-server-warmup"),
        *(f"--page-size={PAGE}", f"--max-total-tokens={2 * tokens}", "--max-running-requests=4"),
        "--enable-unified-cache-external-linker",
        "--unified-cache-external-linker-backend=dynamic",
        f"--unified-cache-external-linker-config={config}",
        *flags,
    ]
    with subprocess.Popen(command, stdout=sys.stderr, start_new_session=True) as process:
        try:
            yield Server(process, f"http://127.0.0.1:{port}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _checks(
    first: Server, second: Server, cache: "subprocess.Popen[bytes]", tokens: int
) -> Iterator[tuple[str, bool]]:
    def forget() -> None:
        for _ in range(3):
            first.ask(_prompt(next(seeds), tokens))

    seeds, prompt = iter(range(1, 100)), _prompt(0, tokens)
    computed, hit = first.ask(prompt), first.ask(prompt)
    yield (
        "a prompt is computed, and then a hit on the device",
        (computed.cached, hit.cached) == (0, tokens),
    )
    other = _prompt(100, tokens)[:PAGE] + prompt[PAGE:]
    first.ask(other)
    yield "one other page changes the answer", first.ask(other).tokens != hit.tokens
    forget()
    yield "a restore gives the tokens and log-probabilities of that hit", first.ask(prompt) == hit
    yield "so does a restore in the other server", second.ask(prompt) == hit
    queue = [_prompt(next(seeds), tokens) for _ in range(4)]
    hits = [[first.ask(each), first.ask(each)][1] for each in queue]
    with ThreadPoolExecutor(len(queue)) as threads:
        answers = list(threads.map(first.ask, queue))
    yield "so do requests that have to wait for room on the device", answers == hits
    forget()
    cache.kill()
    cache.wait()
    yield "the prompt is computed again once the daemon is dead", first.ask(prompt) == computed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--pages", type=int, default=32, help=f"of {PAGE} tokens, in a prompt")
    parser.add_argument("--load-mode", choices=("prefetch", "layer_wise"), default="prefetch")
    parser.add_argument("--start-timeout", type=float, default=300, help="in seconds")
    options, flags = parser.parse_known_args()
    if options.pages < 2:
        parser.error("--pages must be 2 or more")
    tokens, failures = options.pages * PAGE, 0
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_model(folder / "model")
        cache = stack.enter_context(daemon(folder / "socket", 1 << 30))
        servers = (_server(folder, tokens, options.load_mode, flags) for _ in range(2))
        first, second = map(stack.enter_context, servers)
        deadline = time.monotonic() + options.start_timeout
        first.wait(deadline)
        second.wait(deadline)
        for claim, holds in _checks(first, second, cache, tokens):
            print("ok:" if holds else "FAILED:", claim, flush=True)
            failures += not holds
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
