"""TensorRT-LLM's copies. With no GPU, those of the host and the disk run on stream 0."""

import collections
import contextlib
import fcntl
import importlib.metadata
import os
import sys
import time
import types

import pytest
import torch

import kvferry
from driver import Driver
from kvferry import compat
from kvferry.compat import trtllm
from kvferry.compat.trtllm import DiskAddress, DiskToHostTask, HostToDiskTask, MemToMemTask
from tensor_rig import assert_equal, kind, noise, on_device, pinned, read

TIERS = ["device", "host", "disk"]
SLOTS, SRC_SLOTS, DST_SLOTS = 6, [5, 0, 1, 5], [2, 3, 4, 0]
TASKS = {
    (False, False): MemToMemTask,
    (True, False): DiskToHostTask,
    (False, True): HostToDiskTask,
    (True, True): trtllm.DiskToDiskTask,
}


class Memory:
    def __init__(self, place, size):
        self.model = noise(SLOTS, size, dtype=torch.uint8)
        self.tensor = place(self.model)

    def address(self, slot):
        return self.tensor[slot].data_ptr()

    def check(self):
        compat.synchronize()
        assert_equal(self.tensor, self.model)


class Disk:
    def __init__(self, path, size, flags=os.O_RDWR):
        self.model, self.path = noise(SLOTS, size, dtype=torch.uint8), path
        path.write_bytes(self.model.numpy())
        self.fd = os.open(path, flags)

    def __del__(self):
        os.close(self.fd)

    def address(self, slot):
        return DiskAddress(fd=self.fd, pos=slot * self.model.shape[1])

    def check(self):
        compat.synchronize()
        assert self.path.read_bytes() == self.model.numpy().tobytes()


def make_tier(name, size, path):
    if name == "disk":
        disk = Disk(path, size)
        with contextlib.suppress(OSError):  # it stays buffered where the file system refuses
            fcntl.fcntl(disk.fd, fcntl.F_SETFL, os.O_DIRECT)
        return disk
    return Memory(on_device if name == "device" else pinned, size)


@pytest.mark.parametrize("size", [1, 8448, 65536])
@pytest.mark.parametrize("to", TIERS)
@pytest.mark.parametrize("of", TIERS)
def test_every_pair_of_tiers(of, to, size, tmp_path):
    src, dst = make_tier(of, size, tmp_path / "src"), make_tier(to, size, tmp_path / "dst")
    task = TASKS[of == "disk", to == "disk"]
    tasks = [
        task(dst.address(d), src.address(s)) for d, s in zip(DST_SLOTS, SRC_SLOTS, strict=True)
    ]
    copy = getattr(trtllm, f"copy_{of}_to_{to}")
    assert copy is trtllm.get_copier(TIERS.index(to), TIERS.index(of))
    assert copy([], size, 0) == 0
    if kind() == "cpu" and "device" in (of, to):
        with pytest.raises(RuntimeError, match=f"copy_{of}_to_{to}: .*no accelerator"):
            copy(tasks, size, 0)
    else:
        assert copy(tasks=tasks, num_bytes=size, stream=0) == 0
        dst.model[DST_SLOTS] = src.model[SRC_SLOTS]
    dst.check()
    src.check()


def test_the_fields_can_be_written():
    task = trtllm.DiskToDiskTask(dst=DiskAddress(3, 0), src=DiskAddress(4, 8))
    task.dst.pos, task.src = 16, DiskAddress(5, 24)
    assert (task.dst.fd, task.dst.pos, task.src.fd, task.src.pos) == (3, 16, 5, 24)


def test_calls_on_one_stream_keep_their_order(tmp_path):
    size = 1 << 20
    first, disk, last = Memory(torch.clone, size), Disk(tmp_path / "f", size), Memory(pinned, size)
    for slot in range(SLOTS):
        trtllm.copy_host_to_disk([HostToDiskTask(disk.address(0), first.address(slot))], size, 0)
        trtllm.copy_disk_to_host([DiskToHostTask(last.address(slot), disk.address(0))], size, 0)
    compat.synchronize()
    assert_equal(last.tensor, first.model)


@pytest.mark.gpu
def test_a_disk_copy_waits_for_its_stream(tmp_path):
    disk, host = Disk(tmp_path / "f", 4096), Memory(pinned, 4096)
    with Driver() as driver:
        stream = driver.stream()
        gate = driver.gate(stream)
        trtllm.copy_disk_to_host([DiskToHostTask(host.address(1), disk.address(2))], 4096, stream)
        with pytest.raises(kvferry.WaitTimeoutError):
            compat.synchronize(0.05)
        assert torch.equal(host.tensor, host.model)
        gate.open()
    assert torch.equal(host.tensor[1], disk.model[2])


def start_read_past_the_end(tmp_path):
    disk, host = Disk(tmp_path / "f", 512), Memory(pinned, 512)
    tasks = [DiskToHostTask(host.address(i), disk.address(s)) for i, s in enumerate([SLOTS, 3])]
    assert trtllm.copy_disk_to_host(tasks, 512, 0) == 0
    return disk, host


def test_the_end_of_the_file_reaches_synchronize_and_spares_the_next_task(tmp_path):
    disk, host = start_read_past_the_end(tmp_path)
    with pytest.raises(kvferry.FileError, match="end"):
        compat.synchronize()
    assert torch.equal(read(host.tensor)[1], disk.model[3])


@pytest.mark.parametrize("is_open", [True, False], ids=["read-only", "closed"])
def test_a_descriptor_that_cannot_be_written_fails_its_own_call(tmp_path, is_open):
    disk, host = Disk(tmp_path / "f", 64, os.O_RDONLY), Memory(pinned, 64)
    address = DiskAddress(disk.fd if is_open else 1 << 20, 0)
    with pytest.raises(RuntimeError, match="cannot write") as raised:
        trtllm.copy_host_to_disk([HostToDiskTask(address, host.address(0))], 64, 0)
    assert isinstance(raised.value.__cause__, kvferry.FileError)
    compat.synchronize()


def test_a_failure_is_logged_with_no_further_call_and_raised_by_the_next(tmp_path, caplog):
    _, host = start_read_past_the_end(tmp_path)
    deadline = time.monotonic() + 10
    while "a copy failed" not in caplog.text:
        assert time.monotonic() < deadline
        time.sleep(0.001)

    def call_until_it_has_ended():
        while time.monotonic() < deadline:
            trtllm.copy_host_to_host([], 512, 0)

    with pytest.raises(RuntimeError, match=r"an earlier copy failed.*end"):
        call_until_it_has_ended()
    assert trtllm.copy_host_to_host([MemToMemTask(host.address(4), host.address(5))], 512, 0) == 0
    compat.synchronize()
    assert torch.equal(host.tensor[4], host.model[5])


def test_bad_calls_move_nothing(tmp_path):
    disk, host = Disk(tmp_path / "f", 64), Memory(pinned, 64)
    good = HostToDiskTask(disk.address(0), host.address(0))
    for address, size, words in [
        (disk.address(1), -64, "num_bytes"),
        (DiskAddress(-1, 0), 64, "descriptor"),
        (DiskAddress(disk.fd, -64), 64, r"\[1\]"),
        (disk.address(0), 64, "twice|overlap|same"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            trtllm.copy_host_to_disk([good, HostToDiskTask(address, host.address(1))], size, 0)
    disk.check()


BOUND = ["DiskAddress", *(task.__name__ for task in TASKS.values())]
BOUND += [f"copy_{a}_to_{b}" for a in TIERS for b in TIERS if {a, b} != {"device", "disk"}]
ENGINE = "tensorrt_llm.runtime.kv_cache_manager_v2._copy_engine"


@pytest.fixture
def engine(monkeypatch):
    """A module with the engine's names. The engine itself cannot be installed without a GPU."""
    module = types.ModuleType(ENGINE)
    vars(module).update({name: lambda: None for name in [*BOUND, "get_copier"]})
    monkeypatch.setitem(sys.modules, ENGINE, module)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.3.0rc5")
    return module


def test_install_replaces_the_names_and_takes_the_engines_own_tasks(engine, tmp_path):
    before = dict(vars(engine))
    undo = trtllm.install()
    assert all(getattr(engine, name) is getattr(trtllm, name) for name in BOUND)
    disk, host = Disk(tmp_path / "f", 64), Memory(pinned, 64)
    address = collections.namedtuple("DiskAddress", "fd pos")(disk.fd, 128)
    task = collections.namedtuple("CopyTask", "dst src")(address, host.address(0))
    engine.get_copier(2, 1)([task], 64, 0)
    disk.model[2] = host.model[0]
    disk.check()
    undo()
    assert vars(engine) == before


def test_install_refuses_what_it_cannot_change(engine, monkeypatch):
    before = dict(vars(engine))
    with monkeypatch.context() as patch:
        patch.setattr(engine, "__loader__", importlib.machinery.ExtensionFileLoader(ENGINE, "x.so"))
        with pytest.raises(RuntimeError, match="compiled"):
            trtllm.install()
        patch.delitem(sys.modules, ENGINE)
        patch.setitem(sys.modules, "tensorrt_llm", types.ModuleType("tensorrt_llm"))
        with pytest.raises(RuntimeError, match=r"has no .*trtllm_copies\.cpp"):
            trtllm.install()
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.4.0")
    with pytest.raises(RuntimeError, match=r"1\.2 to 1\.3, but tensorrt_llm 1\.4\.0"):
        trtllm.install()
    assert vars(engine) == before
