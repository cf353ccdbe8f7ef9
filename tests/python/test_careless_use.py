"""Slips of a caller in a hurry. Each gets a kvferry.Error that names its cause."""

import copy
import errno
import io
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import kvferry
from support import noise

HUGE = 10**5000  # too long for Python to print
ROWS = noise(4, 8)
KEYS = [b"first", b"second"]


@pytest.fixture
def my(ctx, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache, host = ctx.pool(ROWS), ctx.host_pool(like=[8], items=4)
    store = kvferry.Store(ctx, like=cache, namespace="careless", host_bytes=1024)
    ticket = ctx.copy(host, [0], cache, [0])
    return SimpleNamespace(
        ctx=ctx, cache=cache, host=host, store=store, ticket=ticket, view=host.view()
    )


SLIPS = {
    "batch must be True or False": lambda my: kvferry.Context(batch=ROWS),
    "^cpu_threads is 1000": lambda my: kvferry.Context(cpu_threads=1000),
    r"tensors\[0\] .* not a tuple that starts with ndarray": lambda my: my.ctx.pool([(ROWS, ROWS)]),
    "tensors must be a list of tensors": lambda my: my.ctx.pool({"k": ROWS}),
    r"kvferry.Pool, .* not ndarray of shape \(4, 8\)$": lambda my: my.ctx.host_pool(ROWS, 4),
    r"like must be .* not array\(3\)": lambda my: my.ctx.host_pool(np.array(3), 4),
    "like has more than 65536": lambda my: my.ctx.host_pool(range(1, 1 << 40), 4),
    "items must be an integer .* not True": lambda my: my.ctx.host_pool(my.cache, True),
    "items must be an integer .* not this int": lambda my: my.ctx.host_pool(my.cache, HUGE),
    "path must be .* not <_io": lambda my: my.ctx.file_pool(io.BytesIO(b"a\nb"), my.cache, 4),
    "path must be .* not {": lambda my: my.ctx.file_pool({"a", "b"}, my.cache, 4),
    "path must be .* not ''": lambda my: my.ctx.file_pool("", my.cache, 4),
    r"planes\[0\].base must be": lambda my: my.ctx.raw_pool(
        [kvferry.Plane(base=-1, segment_bytes=8)], place="host", items=1
    ),
    "int64, not float64": lambda my: my.ctx.copy(my.host, np.zeros(1), my.cache, [0]),
    "planes must be .* not True": lambda my: my.ctx.copy(my.host, [0], my.cache, [0], planes=True),
    "planes must be .* this int": lambda my: my.ctx.copy(my.host, [0], my.cache, [0], planes=HUGE),
    "dst must be a kvferry.Spans": lambda my: my.ctx.copy_spans(("host", [], None), None, []),
    "timeout must be": lambda my: my.ticket.wait(HUGE),
    "keys must be a list": lambda my: my.store.put(set(KEYS), my.cache, [0, 1]),
    "src must be a kvferry.Pool": lambda my: my.store.put(KEYS, ROWS, [0, 1]),
    "tls_ca_file must be": lambda my: kvferry.Store(my.ctx, [8], namespace="", tls_ca_file=3),
}


@pytest.mark.parametrize("words", SLIPS)
def test_a_slip_is_named_and_leaves_nothing_behind(my, tmp_path, words):
    with pytest.raises(kvferry.InvalidError, match=words):
        SLIPS[words](my)
    assert not list(tmp_path.iterdir())
    assert my.store.lookup(keys=KEYS) == 0


@pytest.mark.parametrize("name", ["ctx", "cache", "store", "ticket", "view"])
@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_a_handle_is_not_pickled_or_copied(my, name, duplicate):
    with pytest.raises(kvferry.InvalidError, match="cannot be pickled"):
        duplicate(getattr(my, name))


@pytest.mark.parametrize(
    "call",
    [
        lambda my, path: my.ctx.file_pool(path, my.cache, 4),
        lambda my, path: my.ctx.path_info(path),
        lambda my, path: kvferry.Store(my.ctx, [8], namespace="", path=path, disk_bytes=1024),
    ],
)
def test_a_file_error_keeps_its_errno_and_any_name_also_when_pickled(my, call):
    open(b"no\xff", "x").close()
    with pytest.raises(kvferry.FileError) as caught:
        call(my, b"no\xff/folder")
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert (error.errno, r"no\xff/folder" in str(error)) == (errno.ENOTDIR, True)


def test_an_unread_file_error_keeps_its_errno(my, tmp_path):
    (tmp_path / "file").touch()
    with open(tmp_path / "file", "rb") as read_only:
        dst = kvferry.Spans("file", [0], read_only.fileno())
        my.ctx.copy_spans(dst, kvferry.Spans("host", [ROWS.ctypes.data]), [8])
    with pytest.raises(kvferry.FileError) as caught:
        my.ctx.synchronize()
    assert caught.value.errno == errno.EBADF
