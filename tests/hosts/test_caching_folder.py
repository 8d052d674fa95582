"""A Folder on a mount that caches, while another host changes the server's files.

Each test first shows that a plain call gets the cached answer, so that it cannot pass on a mount
which caches nothing.
"""

import errno
import mmap
import os
import shutil

import pytest

from checkpace._core.locations.folder import PAGE, Folder
from tests.support.mounts import caching_mount
from tests.support.processes import call
from tests.support.services import require


@pytest.fixture
def server(tmp_path):
    (tmp_path / "server").mkdir()
    return tmp_path / "server"


@pytest.fixture
def host(server, tmp_path):
    with caching_mount(server, tmp_path / "host") as mount:
        yield mount


@pytest.fixture(params=["rw", "ro"])
def reader(server, tmp_path, request):
    with caching_mount(server, tmp_path / "reader", request.param) as mount:
        yield mount


def create(path, data=b"new"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def read(folder, name, start=0, length=PAGE, cached=False):
    buffer = memoryview(mmap.mmap(-1, length))
    return bytes(buffer[: folder.read(name, start, buffer, cached=cached)])


def snapshot(server):
    return {path: path.lstat().st_ctime_ns for path in (server, *server.rglob("*"))}


def after_refresh(folder, name):
    folder.refresh("step")
    return (folder.path / name).read_bytes()


LOOKS = {
    "size": lambda folder, data: folder.size("step/file") == len(data),
    "get": lambda folder, data: folder.get("step/file") == data,
    "direct read": lambda folder, data: read(folder, "step/file") == data,
    "cached read": lambda folder, data: read(folder, "step/file", cached=True) == data,
    "refresh": lambda folder, data: after_refresh(folder, "step/file") == data,
    "entries": lambda folder, data: list(folder.entries("step").files) == ["file"],
    "exists": lambda folder, data: folder.exists("step/file"),
}
NAMES = ["runs", "runs/a", "runs/a/step", "runs/a/step/file"]


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("missing", NAMES)
def test_a_name_that_was_missing(server, reader, missing, look):
    (server / missing).parent.mkdir(parents=True, exist_ok=True)
    folder = Folder(reader / "runs/a", retry_s=0)
    assert not (reader / missing).exists()
    create(server / "runs/a/step/file")
    assert not (reader / missing).exists()
    before = snapshot(server)
    assert LOOKS[look](folder, b"new")
    assert snapshot(server) == before


@pytest.mark.parametrize("look", ["size", "get", "direct read", "cached read", "refresh"])
@pytest.mark.parametrize("old", [b"", b"o", b"old and longer"])
def test_a_size_that_has_changed(server, reader, old, look):
    create(server / "step/file", old)
    assert (reader / "step/file").read_bytes() == old
    assert (reader / "step/file").stat().st_size == len(old)
    create(server / "step/file")
    assert (reader / "step/file").stat().st_size == len(old)
    assert LOOKS[look](Folder(reader, retry_s=0), b"new")


def test_a_file_that_was_replaced_by_one_of_the_same_size(server, reader):
    folder = Folder(reader, retry_s=0)
    create(server / "file", b"old")
    assert folder.get("file") == b"old"
    create(server / "draft")
    (server / "draft").replace(server / "file")
    assert folder.get("file") == read(folder, "file", cached=True) == b"new"


def test_a_file_that_grows_while_it_is_open(server, reader):
    folder = Folder(reader, retry_s=0)
    create(server / "file", bytes(PAGE))
    assert read(folder, "file", cached=True) == bytes(PAGE)
    create(server / "file", bytes(PAGE) + b"more")
    assert read(folder, "file", start=PAGE, cached=True) == b"more"


def test_a_file_that_was_removed(server, reader):
    create(server / "step/file")
    assert (reader / "step/file").exists()
    shutil.rmtree(server / "step")
    assert (reader / "step/file").exists()
    folder = Folder(reader, retry_s=0)
    for look in (folder.size, folder.get, lambda name: read(folder, name)):
        with pytest.raises(FileNotFoundError):
            look("step/file")
    assert folder.entries("step") == folder.entries() == ({}, [])
    assert not folder.exists("step")


def test_a_link_whose_target_was_missing(server, reader):
    (server / "step").symlink_to("elsewhere/step")
    assert not (reader / "step").exists()
    create(server / "elsewhere/step/file")
    assert not (reader / "step").exists()
    folder = Folder(reader, retry_s=0)
    assert sorted(folder.entries().folders) == ["elsewhere", "step"]
    assert folder.get("step/file") == b"new"
    assert folder.is_link("step")


CHANGES = {
    "put": (lambda folder: folder.put("step/file", b"mine"), {"file": b"mine"}),
    "write": (lambda folder: folder.write("step/file", memoryview(b"mine")), {"file": b"mine"}),
    "delete": (lambda folder: folder.delete(["step/file"]), {}),
    "make": (lambda folder: folder.make("step/inner"), {"file": b"new", "inner": None}),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("missing", NAMES)
def test_a_change_under_a_name_that_was_missing(server, host, missing, change):
    (server / missing).parent.mkdir(parents=True, exist_ok=True)
    folder = Folder(host / "runs/a", retry_s=0)
    assert not (host / missing).exists()
    create(server / "runs/a/step/file")
    assert not (host / missing).exists()
    action, expected = CHANGES[change]
    action(folder)
    left = (server / "runs/a/step").iterdir()
    assert {path.name: path.read_bytes() if path.is_file() else None for path in left} == expected


def test_writing_again_what_another_host_removed(server, host):
    folder = Folder(host / "runs/a", retry_s=0)
    for _ in range(2):
        folder.make("step")
        folder.write("step/file", memoryview(b"mine"))
        assert (server / "runs/a/step/file").read_bytes() == b"mine"
        assert (host / "runs/a/step").is_dir()
        shutil.rmtree(server / "runs")
        assert (host / "runs/a/step").is_dir()


def test_a_cache_that_cannot_be_cleared_is_not_an_absence(server, host, monkeypatch):
    # FUSE before Linux 5.11 takes no notice of the link.
    monkeypatch.setattr(os, "link", lambda source, target: None)
    assert not (host / "file").exists()
    create(server / "file")
    folder = Folder(host, retry_s=0)
    for look in (lambda: folder.size("file"), folder.entries):
        with pytest.raises(OSError, match="cached as missing") as raised:
            look()
        assert raised.value.errno == errno.ESTALE


def get_through_errors(path):
    folder = Folder(path, retry_s=30)
    assert folder.get("file") == b"new"
    assert folder.retries > 0


@pytest.mark.slow
@pytest.mark.parametrize("error", ["ESTALE", "ESHUTDOWN"])
def test_errors_that_pass_are_retried(server, tmp_path, error):
    require(shutil.which("strace"), "strace is not installed")
    create(server / "file")
    strace = ["strace", "-f", "--seccomp-bpf", "-o", tmp_path / "trace", "-P", server / "file"]
    fail = ["-e", "trace=read", "-e", f"inject=read:error={error}:when=1..3"]
    call(get_through_errors, server, under=strace + fail)
