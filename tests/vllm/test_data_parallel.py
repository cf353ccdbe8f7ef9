"""The replicas that `vllm serve` starts share a daemon."""

import asyncio
import json
import sys

from engine import BLOCK, BLOCK_BYTES, prompt
from support import ROOT

sys.path.append(str(ROOT / "bench/vllm_server"))

from models import find_model
from server import Server, request_body


def test_one_replica_restores_what_the_other_computed(model, socket, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")
    settings = {"shared": socket, "host_bytes": "8MiB", "always_load": True}
    transfer = {"kv_connector": "KvferryConnector", "kv_role": "kv_both"}
    config = json.dumps(transfer | {"kv_connector_extra_config": settings})
    flags = ["--data-parallel-size=2", "--enforce-eager", "--max-model-len=512"]
    flags.append(f"--kv-transfer-config={config}")
    server = Server("replicas", find_model(str(model), tmp_path), flags, tmp_path / "log")

    async def ask(replica, name):
        server._http.headers["X-data-parallel-rank"] = str(replica)
        return await server.ask(request_body(prompt(name, 8), 4, 2))

    async def moved(direction, prompts):
        size = prompts * 8 * BLOCK_BYTES
        async with asyncio.timeout(60):
            while await server.metric(f"kv_offload_{direction}_bytes_total") < size:
                await asyncio.sleep(0.1)

    async def check():
        try:
            await server.start()
            for replica, name in enumerate("ab"):
                computed = await ask(replica, name)
                await moved("store", replica + 1)
                restored = await ask(1 - replica, name)
                await moved("load", replica + 1)
                assert (computed.cached_tokens, restored.cached_tokens) == (0, 8 * BLOCK)
                assert restored.tokens == computed.tokens
        finally:
            await server.stop()

    asyncio.run(check())
