"""File pools and file spans."""

import errno
import fcntl
import logging
import os

import numpy as np
import pytest

import kvferry
from kvferry import Spans
from support import noise


@pytest.mark.parametrize("direct", [None, False, True])
@pytest.mark.parametrize("io", ["threads", "io_uring"])
def test_a_file_holds_raw_items_and_keeps_them(ctx, tmp_path, io, direct):
    if io == "io_uring" and ctx.info().no_io_uring:
        pytest.skip(ctx.info().no_io_uring)
    src, dst, path = noise(2, 4, 4096), np.zeros((2, 4, 4096), np.uint8), tmp_path / "kv.bin"
    cache = ctx.pool(list(src))
    with ctx.file_pool(path, like=cache, items=4, direct=direct) as disk:
        ticket = ctx.copy(disk, range(4), cache, range(4), io=io, durable=True)
        ticket.wait()
        assert (ticket.route, ticket.io) == ("file", io)
        if direct is not None:
            assert disk.info().direct == (direct and ctx.path_info(path).direct_alignment > 0)
    assert path.read_bytes() == src.swapaxes(0, 1).tobytes()
    disk = ctx.file_pool(str(path), like=cache, items=4, read_only=True)
    ctx.copy(ctx.pool(list(dst)), [3, 2, 1, 0], disk, range(4), io=io).wait()
    np.testing.assert_array_equal(dst, src[:, ::-1])


def test_striping(ctx, tmp_path):
    src, paths = noise(6, 100), [tmp_path / "a", tmp_path / "b"]
    cache = ctx.pool(src)
    ctx.copy(ctx.file_pool(paths, like=cache, items=6), range(6), cache, range(6)).wait()
    assert [path.read_bytes()[:300] for path in paths] == [src[::2].tobytes(), src[1::2].tobytes()]


def test_a_missing_folder_is_named(ctx, tmp_path):
    with pytest.raises(kvferry.FileError, match="missing"):
        ctx.file_pool(tmp_path / "missing" / "kv.bin", like=[8], items=1)


def test_a_path_is_probed(ctx, tmp_path):
    info = ctx.path_info(tmp_path)
    assert info.file_system
    assert info.free_bytes > 0
    assert info.io in ("threads", "io_uring")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def read_past_the_end(ctx, tmp_path):
    """Submits three spans, of which the second is past the end of its file."""
    (tmp_path / "short").write_bytes(bytes(range(64)))

    def submit(dst):
        with open(tmp_path / "short", "rb") as file:
            to = Spans("host", [row.ctypes.data for row in dst])
            return ctx.copy_spans(to, Spans("file", [8, 640, 32], file.fileno()), [8] * 3, keep=dst)

    return submit


def test_a_failure_names_its_positions_and_the_rest_arrives(ctx, read_past_the_end, caplog):
    dst = np.zeros((3, 16), np.uint8)
    ticket = read_past_the_end(dst)
    with pytest.raises(kvferry.FileError) as caught:
        ticket.wait()
    assert caught.value.failed == ticket.failed == [1]
    assert dst[[0, 2], :8].tolist() == [list(range(8, 16)), list(range(32, 40))]
    del ticket, caught
    ctx.synchronize()
    assert logging.ERROR in [record.levelno for record in caplog.records]


@pytest.mark.parametrize("finish", ["synchronize", "close"])
def test_the_error_of_a_dropped_ticket_is_raised_once(ctx, read_past_the_end, finish):
    read_past_the_end(np.zeros((3, 16), np.uint8))
    with pytest.raises(kvferry.FileError):
        getattr(ctx, finish)()
    getattr(ctx, finish)()


def test_a_failed_write_has_its_errno(ctx):
    src = noise(4096)
    descriptor = os.memfd_create("sealed", os.MFD_ALLOW_SEALING)
    with open(descriptor, "wb") as file:
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW)
        to = Spans("file", [0], [descriptor])
        ticket = ctx.copy_spans(to, Spans("host", [src.ctypes.data]), [4096])
    with pytest.raises(kvferry.FileError) as caught:
        ticket.wait()
    assert caught.value.errno == errno.EPERM
