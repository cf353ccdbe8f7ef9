"""The connector and its spec. vLLM's OffloadingConnector plans the transfers and fences them."""

import copy
import dataclasses
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
    OffloadingConnectorMetadata,
)
from vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector import OffloadingConnector
from vllm.v1.kv_offload.base import OffloadingSpec

from kvferry._context import Context
from kvferry._errors import InvalidError
from kvferry.plugins._vllm import layer_policy, metrics, settings, store_delay
from kvferry.plugins._vllm.layout import SPANS_MACHINES
from kvferry.plugins._vllm.manager import StoreManager
from kvferry.plugins._vllm.steps import StepTimer
from kvferry.plugins._vllm.tier import StoreWorker, Tier

# By engine id, from the start of an engine's worker to that of a scheduler in the same process.
_opened: dict[str, Tier] = {}


class KvferrySpec(OffloadingSpec):  # type: ignore[misc]
    """KvferryConnector selects it. Alone it would not know the model."""

    extra_config_keys = settings.FOR_VLLM
    engine: settings.Engine | None = None

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.replicated_layout = config.replicated_layout

    @classmethod
    def build_metric_definitions(cls, extra_config: Any) -> dict[str, Any]:
        return metrics.definitions()

    def get_worker(self, kv_caches: Any) -> StoreWorker:
        if self.engine is None:
            raise InvalidError('KvferrySpec needs "kv_connector": "KvferryConnector"')
        worker = StoreWorker(self.engine, self.config, kv_caches)
        if _is_one_process(self.engine.config):
            _opened[self.config.engine_id] = worker.tier
        return worker

    def get_manager(self) -> StoreManager:
        return StoreManager(self.config)


@dataclasses.dataclass
class _Metadata(OffloadingConnectorMetadata):  # type: ignore[misc]
    generation: int = 0


def _is_one_process(config: Any) -> bool:
    parallel = config.parallel_config
    is_inline = parallel.distributed_executor_backend in ("uni", "external_launcher")
    return bool(is_inline and parallel.world_size == 1)


def _check_deployment(config: Any, cache_config: Any) -> None:
    parallel = config.parallel_config
    if parallel.nnodes_within_dp > 1:
        why = SPANS_MACHINES
    elif parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        why = "each of its ranks has a scheduler, and they could disagree about a hit"
    elif parallel.prefill_context_parallel_size > 1:
        why = "it uses prefill context parallelism"
    elif cache_config.hisparse_host_num_blocks is not None:
        why = "HiSparse keeps part of its cache in host memory already"
    else:
        return
    raise InvalidError(
        f"KvferryConnector cannot serve this engine: {why}. "
        "Use KvferryPackedSpec with vLLM's OffloadingConnector instead."
    )


def _check_failure_policy(config: Any, is_nested: bool) -> None:
    """In these cases the connector cannot set it."""
    wanted = '"kv_load_failure_policy": "recompute"'
    outermost = get_current_vllm_config() if is_nested else config  # the scheduler reads this one
    policies = {each.kv_transfer_config.kv_load_failure_policy for each in (config, outermost)}
    if policies == {"recompute"}:
        return
    if is_nested:  # it has only a copy of the configuration
        raise InvalidError(f"Set {wanted} on both the MultiConnector and its KvferryConnector")
    if config.model_config.enable_prompt_embeds:  # the model runner has read the policy already
        raise InvalidError(f"--enable-prompt-embeds needs {wanted}")


def _settings_of(config: Any) -> settings.Settings:
    chosen = settings.parse(config.kv_transfer_config.kv_connector_extra_config)
    if "shared" not in chosen.for_store and not _is_one_process(config):
        raise InvalidError("shared is false, but this engine's processes need the daemon")
    return chosen


def _with_spec(config: Any, chosen: settings.Settings) -> Any:
    """A copy of vLLM's configuration, as the base class should see it."""
    extra = chosen.for_vllm | {"spec_name": KvferrySpec.__name__, "spec_module_path": __name__}
    config = copy.copy(config)
    config.kv_transfer_config = dataclasses.replace(
        config.kv_transfer_config, kv_connector_extra_config=extra
    )
    return config


class KvferryConnector(OffloadingConnector):  # type: ignore[misc]
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        _check_deployment(vllm_config, kv_cache_config)
        chosen = _settings_of(vllm_config)
        super().__init__(_with_spec(vllm_config, chosen), role, kv_cache_config)
        self._engine = settings.Engine(
            vllm_config, kv_cache_config, chosen.for_store, chosen.must_share
        )
        self._timer: StepTimer | None = None
        self._layer_policy: layer_policy.LayerPolicy | None = None
        self._store_delay: store_delay.StoreDelay | None = None
        self._own_context: Context | None = None
        if role == KVConnectorRole.WORKER:
            self.connector_worker.spec.engine = self._engine
        else:
            manager = self.scheduler.manager
            manager.prefill.step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
            # With no time for computing, every hit is loaded.
            self._timer = (
                None if chosen.always_load else StepTimer(manager.prefill, manager.request_of)
            )
            if chosen.by_layer and layer_policy.is_possible(vllm_config, kv_cache_config):
                policy = layer_policy.LayerPolicy(vllm_config, self.scheduler, manager.prefill)
                self._layer_policy, manager.on_host_hit = policy, policy.consider
            if store_delay.is_possible(vllm_config, self.scheduler.config.kv_group_configs):
                self._store_delay = store_delay.StoreDelay(manager.request_of)
            # vLLM's default fails the request. Its scheduler reads this after making the connector.
            vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"

    @classmethod
    def kv_cache_access(cls, kv_transfer_config: Any) -> Any:
        """vLLM asks before it loads the model, which is the time to refuse a bad setting."""
        settings.parse(kv_transfer_config.kv_connector_extra_config)
        return super().kv_cache_access(kv_transfer_config)

    @classmethod
    def build_prom_metrics(cls, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
        config = _with_spec(vllm_config, _settings_of(vllm_config))
        return super().build_prom_metrics(config, *arguments, **keywords)

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        _check_failure_policy(self._engine.config, get_kv_transfer_group() is not self)
        self._engine.tensors = kv_caches
        super().register_kv_caches(kv_caches)

    def get_handshake_metadata(self) -> Any:
        worker = self.connector_worker.worker
        fingerprint = worker.fingerprint and worker.fingerprint.result()
        return dataclasses.replace(worker.tier.layout, fingerprint=fingerprint)

    def set_xfer_handshake_metadata(self, metadata: dict[Any, Any]) -> None:
        """Each rank has sent the same layout. A scheduler copies nothing, so it pins nothing."""
        if self.scheduler.manager.tier is not None:
            return
        layout = metadata[min(metadata)]
        tier = _opened.pop(self._engine.config.kv_transfer_config.engine_id, None)
        if tier is None:
            self._own_context = Context(accelerator="none")
            tier = Tier(self._own_context, layout, self._engine.settings)
        self.scheduler.manager.connect(tier, layout)

    set_xfer_handshake_metadata_pp_aware = set_xfer_handshake_metadata

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> Any:
        if self.scheduler.manager.must_wait(request):
            return None, False
        self.scheduler.manager.note_gpu_hit(request, num_computed_tokens)
        answer = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if self._layer_policy:
            self._layer_policy.end_lookup()
        return answer

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        self._gpu_blocks = gpu_block_pool
        super().bind_gpu_block_pool(gpu_block_pool)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self.scheduler.manager.note_admission(request, num_external_tokens)
        if self._layer_policy:
            self._layer_policy.note_admission(request)
        super().update_state_after_alloc(request, blocks, num_external_tokens)

    def update_connector_output(self, connector_output: Any) -> None:
        if self._timer:
            self._timer.poll()
        if self._layer_policy:
            self._layer_policy.confirm(connector_output.kv_connector_worker_meta)
            if connector_output.invalid_block_ids:
                self.scheduler.manager.note_failed_step()
                # vLLM evicts the blocks of running requests, and not those of an aborted one.
                self._gpu_blocks.evict_blocks(set(range(self._gpu_blocks.num_gpu_blocks)))
        super().update_connector_output(connector_output)

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        if self._timer:
            self._timer.schedule(scheduler_output)
        if self._store_delay:
            # A failed load drops the stores that were planned by then, so these cannot wait.
            is_loading = self._layer_policy and self._layer_policy.is_loading
            scheduler_output = self._store_delay.apply(scheduler_output, not is_loading)
        theirs = super().build_connector_meta(scheduler_output)
        if self._layer_policy:
            self._layer_policy.end_step(theirs.load_jobs)
        return _Metadata(**vars(theirs), generation=self.scheduler.manager.generation)

    def handle_preemptions(self, kv_connector_metadata: Any) -> None:
        """It is the first call of a step, and submits the stores of the last."""
        self.connector_worker.worker.generation = kv_connector_metadata.generation
        super().handle_preemptions(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **keywords: Any) -> None:
        # A full CUDA graph has no attention metadata here, and calls no hook.
        self.connector_worker.worker.calls_hooks = forward_context.attn_metadata is not None
        super().start_load_kv(forward_context, **keywords)

    def wait_for_layer_load(self, layer_name: str) -> None:
        worker = self.connector_worker.worker
        worker.layers.silent.discard(layer_name)
        if worker.layer_load:
            worker.layer_load.wait_for_layer(layer_name)

    def finish_forward(self) -> None:
        if load := self.connector_worker.worker.layer_load:
            load.end_forward()
        super().finish_forward()

    def wait_for_save(self) -> None:
        """Sampling has been launched by now, so the host can wait for the load's result."""
        self.connector_worker.worker.settle_layer_load()
        super().wait_for_save()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return set(self.connector_worker.worker.take_failed_blocks())

    def shutdown(self) -> None:
        super().shutdown()
        if self._own_context:
            self._own_context.close()

    def unregister_kv_caches(self) -> None:
        """The cache's memory is about to go, and a load from disk is not on any stream yet."""
        worker = self.connector_worker.worker
        worker.wait([*worker.jobs, *worker.queued_loads])

    def bind_connector_metadata(self, connector_metadata: Any) -> None:
        super().bind_connector_metadata(connector_metadata)
        self.connector_worker.worker.generation = connector_metadata.generation
        self.connector_worker.worker.mark_forward(bool(connector_metadata.load_jobs))

    def on_new_request(self, request: Any) -> None:
        super().on_new_request(request)
        self.scheduler.manager.learn_inputs(request)
