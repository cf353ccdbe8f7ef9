"""One process puts the KV of a prompt in a Valkey or Redis cluster. Another answers from it.

The second process knows only the tokens. It finds their blocks by key, computes none of the
prompt, and gets the same logits. Needs torch, transformers and a running server.
"""

import argparse
import subprocess
import sys

import torch

import kvferry
from offload_prompt import BLOCK_TOKENS, Engine


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("remote", help="such as valkey://127.0.0.1:6379")
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--blocks", type=int, default=64, help="the prompt's length, in 16 tokens")
    parser.add_argument("--expect", help="be the second process, and compare with this hash")
    options = parser.parse_args(arguments)

    engine = Engine(options.model, 2 * options.blocks, packed=False)
    blocks = torch.randperm(2 * options.blocks).tolist()[: options.blocks]
    keys = kvferry.prefix_keys(engine.prompt(options.blocks)[0], page_tokens=BLOCK_TOKENS)
    with kvferry.Context() as ctx:
        cache = ctx.pool(engine.planes)
        namespace = f"{options.model}/{engine.planes[0].dtype}"
        store = kvferry.Store(ctx, like=cache, namespace=namespace, remote=options.remote)
        hits = store.lookup(keys)
        print(f"the store has {hits} of {len(keys)} blocks")
        if options.expect:
            store.get(keys[:hits], cache, blocks[:hits]).wait()
            return (
                0 if engine.compare("answered by the second process", blocks, options.expect) else 1
            )

        text, digest = engine.answer(engine.prefill(blocks))
        print(f"computed by the first process: {text!r}", flush=True)
        store.put(keys, cache, blocks).wait()
        store.flush()
    second = [sys.executable, __file__, *arguments, "--expect", digest]
    return subprocess.run(second, check=False).returncode


if __name__ == "__main__":
    with torch.inference_mode():
        sys.exit(main(sys.argv[1:]))
