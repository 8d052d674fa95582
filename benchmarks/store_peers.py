"""The store, its peers and the bare machine, each as functions that return their own clocks.

A save returns seconds by the clock's name. Every engine's bytes are synced before `durable` stops,
and every load begins with the page cache emptied and ends with each byte in the state.
"""

import ctypes
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import checkpace
from checkpace._store.memory import Buffer

PART = 16 * 2**20


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def each_file(folder, action):
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        action(descriptor)
        os.close(descriptor)


def cold(folder, load):
    each_file(folder, lambda file: os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED))
    return timed(load)


def emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    os.sync()
    return folder


def state_dicts(state):
    return {name: part.state_dict() for name, part in state.items()}


def flat(state):
    """Each tensor once, as safetensors refuses tied ones."""
    model, optimizer = state["model"], state["optimizer"].state_dict()["state"]
    tensors = {name: each.detach() for name, each in model.named_parameters()}
    return tensors | {f"{n}.{key}": t for n, each in optimizer.items() for key, t in each.items()}


def emptied_optimizer(state):
    """As after a relaunch, when it has no state yet. Returns its state_dict with shapes alone."""
    saved = state["optimizer"].state_dict()
    state["optimizer"].state.clear()
    shapes = {n: {key: t.shape for key, t in each.items()} for n, each in saved["state"].items()}
    return saved | {"state": shapes}


def allocated(shapes):
    state = {n: {k: torch.empty(s) for k, s in each.items()} for n, each in shapes["state"].items()}
    return shapes | {"state": state}


def both_loads(folder, state, load):
    """For an engine that fills only tensors that exist."""

    def anew():
        state["optimizer"].load_state_dict(allocated(shapes))
        load()

    in_place = cold(folder, load)
    shapes = emptied_optimizer(state)
    return {"load in place": in_place, "load": cold(folder, anew)}


class Ours:
    """With keep=1. The space of the save before is freed after `durable`, by `pruned`."""

    def __init__(self, location, state):
        self.location, self.state, self.step = location, state, 0
        self.store = checkpace.Store(location, keep=1)

    def save(self):
        self.step += 1
        began = time.perf_counter()
        save = self.store.save(self.step, self.state)
        blocked = time.perf_counter() - began
        save.wait()
        durable = time.perf_counter() - began
        self.store.wait()
        clocks = {"blocked": blocked, "durable": durable, "pruned": time.perf_counter() - began}
        os.sync()
        return clocks

    def load(self):
        def restore():
            with checkpace.Store(self.location, read_only=True) as store:
                assert store.restore(self.state) == self.step

        clock = timed if isinstance(self.location, str) else lambda f: cold(self.location, f)
        in_place = clock(restore)
        emptied_optimizer(self.state)
        return {"load in place": in_place, "load": clock(restore)}


class DcpAsync:
    def __init__(self, folder, state):
        self.folder, self.state = folder, state
        self.stager = DefaultStager(StagingOptions(False, False, False, False))

    def save(self):
        emptied(self.folder)
        began = time.perf_counter()
        future = dcp.async_save(
            state_dicts(self.state),
            checkpoint_id=self.folder,
            async_stager=self.stager,
            no_dist=True,
        )
        blocked = time.perf_counter() - began
        future.result()
        each_file(self.folder, os.fsync)
        return {"blocked": blocked, "durable": time.perf_counter() - began}

    def load(self):
        def load():
            dcp.load(state_dicts(self.state), checkpoint_id=self.folder, no_dist=True)

        return both_loads(self.folder, self.state, load)


class OneFile:
    def __init__(self, folder, state):
        self.folder, self.state, self.file = folder, state, folder / "file"

    def save(self):
        emptied(self.folder)
        blocked = timed(self.write)
        return {
            "blocked": blocked,
            "durable": blocked + timed(lambda: each_file(self.folder, os.fsync)),
        }


class TorchSave(OneFile):
    def write(self):
        torch.save(state_dicts(self.state), self.file)

    def load(self):
        def load():
            for name, part in torch.load(self.file, weights_only=True).items():
                self.state[name].load_state_dict(part)

        def mapped():
            read = torch.load(self.file, weights_only=True, mmap=True)
            self.state["model"].load_state_dict(read["model"])
            for number, mine in self.state["optimizer"].state_dict()["state"].items():
                for key, tensor in mine.items():
                    tensor.copy_(read["optimizer"]["state"][number][key])

        clocks = both_loads(self.folder, self.state, mapped)
        emptied_optimizer(self.state)
        return clocks | {"load, not mapped": cold(self.folder, load)}


class Safetensors(OneFile):
    def write(self):
        save_file(flat(self.state), self.file)

    def load(self):
        def load():
            # The library maps the file, so a tensor has not been read until it is copied.
            read = load_file(self.file)
            for key, tensor in flat(self.state).items():
                tensor.copy_(read[key])

        return both_loads(self.folder, self.state, load)


class Machine:
    """One block of the same size: copied, written and read directly, the faster of two ways."""

    def __init__(self, folder, state):
        self.folder, self.file = folder, folder / "file"
        self.size = sum(each.nbytes for each in flat(state).values()) // 4096 * 4096
        self.source = torch.randint(256, (self.size,), dtype=torch.uint8)
        self.buffer = Buffer(self.size)

    def save(self):
        target = torch.frombuffer(self.buffer.view, dtype=torch.uint8)
        copy = min(
            timed(lambda: ctypes.memmove(self.buffer.address, self.source.data_ptr(), self.size)),
            timed(lambda: target.copy_(self.source)),
        )
        return {"blocked": copy, "durable": min(self._write(1), self._write(4))}

    def load(self):
        return {"load in place": min(self._read(1), self._read(4))}

    def _write(self, threads):
        def write():
            file = os.open(self.file, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
            os.posix_fallocate(file, 0, self.size)
            self._in_parts(threads, lambda part, at: os.pwrite(file, part, at))
            os.fsync(file)
            os.close(file)

        emptied(self.folder)
        return timed(write)

    def _read(self, threads):
        def read():
            file = os.open(self.file, os.O_RDONLY | os.O_DIRECT)
            self._in_parts(threads, lambda part, at: os.preadv(file, [part], at))
            os.close(file)

        return cold(self.folder, read)

    def _in_parts(self, threads, move):
        view, starts = self.buffer.view, range(0, self.size, PART)
        with ThreadPoolExecutor(threads) as pool:
            assert sum(pool.map(lambda at: move(view[at : at + PART], at), starts)) == self.size


class RawS3:
    """The same bytes as one object, with the client's defaults."""

    def __init__(self, client, state):
        self.client = client
        size = sum(each.nbytes for each in flat(state).values())
        self.data = memoryview(torch.randint(256, (size,), dtype=torch.uint8).numpy())

    def save(self):
        return {"durable": timed(lambda: self.client.put("raw", self.data))}

    def load(self):
        def read(at):
            return len(self.client.get_range("raw", start=at, length=PART))

        with ThreadPoolExecutor(8) as pool:
            starts = range(0, len(self.data), PART)
            return {"load in place": timed(lambda: sum(pool.map(read, starts)))}
