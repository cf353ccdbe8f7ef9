"""A whole vLLM engine in this process, which a test steps by hand."""

import itertools
import json
import random
import time

from vllm import EngineArgs, LLMEngine, SamplingParams

from fake_worker import WRONG_TOKEN

BLOCK, GPU_BLOCKS = 16, 48
BLOCK_BYTES = BLOCK * 2 * 2 * 2 * 32 * 2  # layers, heads, K and V, values, bytes
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 1000,
    "max_position_embeddings": 4096,
}


def write_model(folder, weights=bytes(1 << 16), **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def prompt(name, blocks):
    """A longer one of the same name begins with the same blocks."""
    return random.Random(name).choices(range(10, 1000), k=blocks * BLOCK + 1)


def host(blocks):
    return {"host_bytes": blocks * BLOCK_BYTES, "packed": None}


class Engine:
    started = 0

    def __init__(self, settings, connector="KvferryConnector", **flags):
        Engine.started = time.time()
        if connector == "KvferryConnector" and not flags.pop("bare", False):
            sized = "host_bytes" in settings or "cpu_bytes_to_use" in settings
            settings = settings if sized else settings | {"host_bytes": 256 * BLOCK_BYTES}
            # A test has no daemon unless it asks for one, and a fake's speed means nothing.
            settings = {"shared": False, "always_load": True} | settings
        transfer = {"kv_connector": connector, "kv_role": flags.pop("role", "kv_both")}
        defaults = {
            "skip_tokenizer_init": True,
            "enforce_eager": True,
            "block_size": BLOCK,
            "kv_cache_memory_bytes": GPU_BLOCKS * BLOCK_BYTES,
            "max_model_len": 40 * BLOCK,
            "max_num_batched_tokens": 8 * BLOCK,
            "max_num_seqs": 8,
            "kv_transfer_config": transfer | {"kv_connector_extra_config": settings},
        }
        self.llm = LLMEngine.from_engine_args(EngineArgs(**defaults | flags))
        self.core = self.llm.engine_core.engine_core
        self.scheduler = self.core.scheduler
        driver = getattr(self.core.model_executor, "driver_worker", None)
        self.worker = driver and driver.worker  # None if the workers are other processes
        self.finished, self.names, self.is_running = {}, map(str, itertools.count()), True

    @property
    def manager(self):
        return self.scheduler.connector.scheduler.manager

    @property
    def store(self):
        return self.manager._store

    @property
    def copier(self):
        return self.worker.connector.kv_connector.connector_worker.worker

    def add(self, tokens, new_tokens=1, lora=None, **inputs):
        name = next(self.names)
        sampling = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        self.llm.add_request(
            name, {"prompt_token_ids": tokens} | inputs, sampling, lora_request=lora
        )
        return name

    def step(self):
        for output in self.llm.step():
            assert WRONG_TOKEN not in output.outputs[0].token_ids
            if output.finished:
                assert output.outputs[0].finish_reason in ("length", "abort")
                self.finished[output.request_id] = output
        assert not self.worker or self.worker.wrong_tokens == 0

    def step_until(self, condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            self.step()

    def drain(self):
        self.step_until(lambda: not (self.scheduler.has_requests() or self.core.batch_queue))

    def computed_tokens(self):
        ((wrong, computed),) = set(self.core.collective_rpc("tally"))
        assert wrong == 0
        return computed

    def hits(self, tokens, **keywords):
        """The blocks of a prompt that are not computed, from an empty GPU."""
        self.drain()
        assert self.llm.reset_prefix_cache()
        self.core.collective_rpc("zero_cache_now")
        before = self.computed_tokens()
        name = self.add(tokens, **keywords)
        self.drain()
        assert name in self.finished
        return (len(tokens) - (self.computed_tokens() - before)) // BLOCK

    def assert_nothing_is_held(self):
        self.drain()
        assert self.scheduler.kv_cache_manager.usage == 0
        assert not self.worker or not self.copier.jobs
        assert not self.manager._requests
        assert self.store.counters()["leased_blocks"] == 0
        self.computed_tokens()

    def stop(self):
        if self.is_running:
            self.is_running = False
            self.llm.engine_core.shutdown()
