"""Plain copies by address, and the plans that chain them with block transfers."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kvferry._errors import InvalidError, logger
from kvferry._integers import RawIntegers
from kvferry._types import Spans
from kvferry.compat._blocks import has_accelerator
from kvferry.compat._runtime import context, drop_in
from kvferry.compat.lmcache._blocks import BlockMove, geometry_of, object_bytes
from kvferry.compat.lmcache._formats import format_of, goes_to_engine
from kvferry.compat.lmcache._layout import HOST, Layout, layout_of, table_at, table_of


class StagingCopy(NamedTuple):
    dest: int
    src: int
    nbytes: int
    host_offset: int


class LaunchVar(NamedTuple):
    group_idx: int
    block_ids_offset: int
    total_blocks: int
    num_objects: int
    skip_prefix_n_blocks: int


class BatchStep(NamedTuple):
    staging: Sequence[StagingCopy]
    launches: Sequence[LaunchVar]


class KernelGroupSpec(NamedTuple):
    paged_buffer_ptrs: int
    lmcache_objects_ptrs: Sequence[int]
    shape_desc: Any
    lmcache_chunk_size: int
    engine_kv_format: Any
    block_ids_base: int
    block_ids_capacity: int


class DirectCopyGroupSpec(NamedTuple):
    paged_layer_ptrs: Sequence[int]
    shape_desc: Any
    engine_kv_format: Any
    slots_per_chunk: int
    byte_offset_in_object: int
    block_ids: Sequence[int]


class DirectCopyObject(NamedTuple):
    host_ptr: int
    host_offset: int
    nbytes: int
    chunk_idx: int
    skip_prefix_n_blocks: Sequence[int]


def _check_alignment(alignment: int) -> None:
    """Only checked: the library finds the seams between registrations by itself."""
    if alignment < 1 or alignment & (alignment - 1):
        raise InvalidError(f"the host buffer's alignment is {alignment}, not a power of two")


def copy_plain(
    dests: Sequence[int], srcs: Sequence[int], sizes: Sequence[int], keep: object = None
) -> None:
    """The addresses say where each side is: an object may be on a device, an engine on the CPU."""
    has_accelerator()
    shared = context()
    ticket = shared.copy_spans(Spans(None, dests), Spans(None, srcs), sizes, keep=keep)
    if ticket.route == "cpu" and all(shared._address_info(a[0])[0] == HOST for a in (dests, srcs)):
        ticket.wait()


@drop_in
def lmcache_memcpy_async(
    dest: int,
    src: int,
    nbytes: int,
    direction: Any,
    host_buffer_offset: int,
    host_buffer_alignments: int,
) -> None:
    _check_alignment(host_buffer_alignments)
    goes_to_engine(direction)
    copy_plain((dest,), (src,), (nbytes,))


@dataclasses.dataclass(frozen=True)
class _Staging:
    copies: Sequence[StagingCopy]

    def run(self, to_engine: bool) -> None:
        if self.copies:
            dests, srcs, sizes, _ = zip(*self.copies, strict=True)
            copy_plain(dests, srcs, sizes)


def _launcher(spec: KernelGroupSpec) -> Callable[[LaunchVar], BlockMove]:
    geometry = geometry_of(spec.shape_desc, spec.engine_kv_format)
    layout = layout_of(geometry, table_at(spec.paged_buffer_ptrs, geometry), by_block=True)
    on_device = context()._address_info(spec.block_ids_base)[0] != HOST
    block_ids = RawIntegers(spec.block_ids_base, spec.block_ids_capacity, on_device)

    def check(launch: LaunchVar) -> BlockMove:
        _, start, count, objects, skip = launch
        if not 1 <= objects <= len(spec.lmcache_objects_ptrs):
            raise InvalidError(
                f"num_objects is {objects}, and the group has {len(spec.lmcache_objects_ptrs)}"
            )
        if not 0 <= start <= start + count <= spec.block_ids_capacity:
            raise InvalidError(
                f"block ids {start} to {start + count} are outside the block_ids_capacity of "
                f"{spec.block_ids_capacity}"
            )
        addresses, ids = spec.lmcache_objects_ptrs[:objects], block_ids[start : start + count]
        return BlockMove(layout, addresses, ids, spec.lmcache_chunk_size, skip)

    return check


@functools.cache
def _warn_of_timing() -> None:
    logger.warning("LMCache asked for the timing of transfer phases, which is not recorded")


@drop_in
def execute_object_group_transfer(
    direction: Any,
    device: Any,
    host_buffer_alignment: int,
    kernel_group_specs: Sequence[KernelGroupSpec],
    batch_steps: Sequence[BatchStep],
    phase_timing_enabled: bool = False,
    session_id: str = "",
) -> None:
    """A step's copies come before its launches towards the engine, and else after them."""
    to_engine = goes_to_engine(direction)
    _check_alignment(host_buffer_alignment)
    if phase_timing_enabled:
        _warn_of_timing()
    launchers = [_launcher(spec) for spec in kernel_group_specs]
    work: list[BlockMove | _Staging] = []
    for staging, launches in batch_steps:
        for launch in launches:
            if not 0 <= launch.group_idx < len(launchers):
                raise InvalidError(
                    f"group_idx is {launch.group_idx}, and there are {len(launchers)} groups"
                )
        moves = [launchers[launch.group_idx](launch) for launch in launches]
        work += [_Staging(staging), *moves] if to_engine else [*moves, _Staging(staging)]
    for part in work:
        part.run(to_engine)


def batch_memcpy_supported() -> bool:
    """LMCache's gate for the direct transfer, which needs no call that a driver may lack."""
    return True


@drop_in
def direct_copy_format_supported(engine_kv_format: Any) -> bool:
    """Whether a block is one run of bytes. The others are faster through device buffers."""
    form = format_of(int(engine_kv_format))
    return not (form.heads_first or form.has_scales or "NP" in form.lists)


def _direct_move(
    layout: Layout, spec: DirectCopyGroupSpec, target: DirectCopyObject, skip: int
) -> BlockMove:
    end = spec.byte_offset_in_object + object_bytes(layout.geometry, spec.slots_per_chunk)
    if spec.byte_offset_in_object < 0 or end > target.nbytes:
        raise InvalidError(f"a group ends at byte {end} of an object of {target.nbytes}")
    blocks = spec.slots_per_chunk // layout.geometry.block_size
    if not 0 <= target.chunk_idx * blocks <= len(spec.block_ids) - blocks:
        raise InvalidError(
            f"chunk_idx is {target.chunk_idx}, and there are {len(spec.block_ids)} block ids, "
            f"{blocks} for each chunk"
        )
    ids = spec.block_ids[target.chunk_idx * blocks : (target.chunk_idx + 1) * blocks]
    address = target.host_ptr + spec.byte_offset_in_object
    return BlockMove(layout, [address], ids, spec.slots_per_chunk, skip)


@drop_in
def execute_direct_copy_transfer(
    direction: Any,
    device: Any,
    host_buffer_alignment: int,
    group_specs: Sequence[DirectCopyGroupSpec],
    objects: Sequence[DirectCopyObject],
) -> int:
    """Between host objects and the cache, with host ids. Returns the number of transfers."""
    to_engine = goes_to_engine(direction)
    _check_alignment(host_buffer_alignment)
    for target in objects:
        if len(target.skip_prefix_n_blocks) != len(group_specs):
            raise InvalidError(
                f"skip_prefix_n_blocks has {len(target.skip_prefix_n_blocks)} entries for "
                f"{len(group_specs)} groups"
            )
    moves = []
    for index, spec in enumerate(group_specs):
        geometry = geometry_of(spec.shape_desc, spec.engine_kv_format)
        layout = layout_of(geometry, table_of(spec.paged_layer_ptrs), by_block=True)
        moves += [_direct_move(layout, spec, t, t.skip_prefix_n_blocks[index]) for t in objects]
    for move in moves:
        move.run(to_engine)
    return len(moves)
