"""Rank 0 of a job of 16,384 ranks, and a save's requests with 1,000 checkpoints kept.

Rank 0 is a real Store with real DTensors, on PyTorch's fake process group. Only its connections are
replaced: they deliver what its children would send, which is made while the clock is stopped.
"""

import os
import pickle
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import checkpace
from benchmarks.harness import Results
from checkpace._core.locations import open_location
from checkpace._core.locations.folder import Folder
from checkpace._core.threads import in_parallel
from checkpace._distributed import ranks, tree
from checkpace._store import manifest, names, planning, replicas, saving
from checkpace._store.grids import Box
from checkpace._store.snapshot import RankReport
from tests.support import object_stores
from tests.support.proxy import proxy_to

RANKS, TENSORS = 16_384, 3_000
ROWS = (16_384, 1_024, 1_024, 16_384, 53_248, 53_248, 16_384, 128_256)
"""With 12,288 columns of float32, the tensors take 5.3 TB. Most do not divide evenly."""


class OtherRanks:
    """Makes what each other rank would send. Ranks whose shards are alike share that work."""

    def __init__(self, location, shards):
        self.location, self.shards = location, shards
        self.assignments, self._forms, self._files, self._plans = [], [], {}, {}

    def results(self, mine, branch):
        """Return the results of a branch's ranks, in an exchange in which rank 0's is `mine`."""
        if isinstance(mine, replicas.FingerprintDigest):
            return [self._digest(mine, rank) for rank in branch]
        if isinstance(mine, planning.Offer):
            self._forms = list(mine.copies)
            return [self._offer(rank) for rank in branch]
        if isinstance(mine, planning.FilePlan):
            return self._file_plans(branch)
        if is_report(mine):
            return [[self._report(mine[0], rank)] for rank in branch]
        return [mine] * len(branch)

    def _digest(self, mine, rank):
        pieces = {
            (layout, rank % self.shards): hashed for (layout, _), hashed in mine.pieces.items()
        }
        return mine._replace(pieces=pieces)

    def _rows(self, rows, rank):
        step = -(-rows // self.shards)
        start = min(rank % self.shards * step, rows)
        return start, min(step, rows - start)

    def _holdings(self, rank, forms):
        for form in forms:
            if form.cuts:
                start, rows = self._rows(form.shape[0], rank)
                box = Box((start, 0), (rows, form.shape[1]))
                yield planning.Holding(form, rank - rank % self.shards, box)
            else:
                own = form._replace(key=form.key.replace("@0", f"@{rank}"))
                yield planning.Holding(own, rank, Box.whole(form.shape))

    def _offer(self, rank):
        # A rank offers only the copies that begin with it, so one sharded tensor stands for all.
        forms = self._forms if rank % self.shards == 0 else self._forms[:1] + self._forms[TENSORS:]
        return planning.offer(list(self._holdings(rank, forms)), rank)

    def _file_plans(self, branch):
        plans, kinds = [], Counter()
        for rank in branch:
            kind = (rank // self.shards, *(self._rows(rows, rank)[1] for rows in ROWS))
            if kind not in self._plans:
                held = list(self._holdings(rank, self._forms))
                made = planning.plan_files(held, self.assignments[rank], frozenset())
                self._plans[kind] = (rank, *made)
            model, self._files[rank], plan = self._plans[kind]
            files = [
                (header, [(key.replace(f"@{model}", f"@{rank}"), *at) for key, *at in chunks])
                for header, chunks in plan.files
            ]
            plans.append(planning.FilePlan(files, Counter()))
            kinds[kind] += 1
        for kind, count in kinds.items():
            for form, elements in self._plans[kind][2].elements.items():
                plans[0].elements[form] += count * elements
        return plans

    def _report(self, mine, rank):
        (folder,) = self.location.glob("step-*")

        def sparse_file(name, size):
            with (folder / name).open("wb") as file:
                file.truncate(size)
            blocks = -(-size // manifest.BLOCK_BYTES)
            return manifest.StoredFile(name, size, os.urandom(8 * blocks).hex(" ", 8).split())

        shards = [
            sparse_file(names.shard_file(rank, number), shard.bytes)
            for number, shard in enumerate(self._files[rank])
        ]
        record = sparse_file(names.record_file(rank), mine.record.bytes)
        return pickle.loads(pickle.dumps(mine._replace(shards=shards, record=record)))


def is_report(result):
    return isinstance(result, list) and result and isinstance(result[0], RankReport)


class RankZero(ranks.Ranks):
    """The real exchanges, with this object in the place of the tree's connections."""

    def __init__(self, others):
        super().__init__(distributed=False, timeout_s=1)
        self.size, self.branches, self._tree = RANKS, tree.branches(range(RANKS)), self
        self._others, self._inbox, self._stopped_s = others, [], 0
        self.reported_at = None

    def clock(self):
        return time.process_time() - self._stopped_s

    def merge_and_scatter(self, work, merge, choose):
        def work_on_all():
            mine, began = work(), time.process_time()
            merged = (merge(self._others.results(mine, branch)) for branch in self.branches)
            self._inbox = [pickle.dumps(ranks._Message({self.doing}, result)) for result in merged]
            self._stopped_s += time.process_time() - began
            if is_report(mine):
                self.reported_at = self.clock()
            return mine

        def choose_and_note(merged):
            answers = choose(merged)
            if isinstance(merged, planning.Offer):
                self._others.assignments = answers
            return answers

        return super().merge_and_scatter(work_on_all, merge, choose_and_note)

    def receive_from_children(self):
        return self._inbox

    def send_down(self, messages):
        pass

    def join_node(self):
        return None


def sharded_state(copies, value):
    shards = RANKS // copies
    mesh, columns = init_device_mesh("cpu", (copies, shards)), 12_288 // copies
    state = {}
    for number in range(TENSORS):
        rows = ROWS[number % len(ROWS)]
        state[f"layers.{number // 8}.block.{number % 8}.weight"] = DTensor.from_local(
            torch.full((-(-rows // shards), columns), value),
            mesh,
            [Replicate(), Shard(0)],
            shape=(rows, columns),
            stride=(columns, 1),
        )
    return {"model": state}


def many_ranks(results, location, label, copies):
    zero = RankZero(OtherRanks(location, RANKS // copies))
    spent, metadata = Counter(), []

    def timed(method):
        def call(*arguments):
            began, result = zero.clock(), method(*arguments)
            spent["plan"] += zero.clock() - began
            return result

        return call

    def commit(save, method=saving.BackgroundSave.commit):
        size = method(save)
        spent["commit"] = zero.clock() - zero.reported_at
        return size

    def get(folder, name, method=Folder.get):
        metadata.append(len(data := method(folder, name)))
        return data

    def read(folder, name, start, into, *, cached, method=Folder.read):
        is_header = start == 0 and len(into) < manifest.BLOCK_BYTES
        if is_header or not name.endswith(".safetensors"):
            metadata.append(len(into))
        return method(folder, name, start, into, cached=cached)

    with (
        mock.patch("checkpace._store.store.Ranks", return_value=zero),
        mock.patch.object(replicas, "differing", timed(replicas.differing)),
        mock.patch.object(planning.Planner, "_plan", timed(planning.Planner._plan)),
        mock.patch.object(saving.BackgroundSave, "commit", commit),
        checkpace.Store(location) as store,
    ):
        size = store.save(1, sharded_state(copies, 1.0)).wait().bytes
        store.wait()
        results.add(f"{label}: the checkpoint, TB", size / 1e12)
        results.add(f"{label}: rank 0 plans, CPU s", spent["plan"], at_most=5)
        results.add(f"{label}: rank 0 commits, CPU s", spent["commit"], at_most=2)
        # With several copies, rank 0 would need other ranks' files, and those are only holes.
        if copies == 1:
            with mock.patch.multiple(Folder, get=get, read=read):
                assert store.restore(state := sharded_state(copies, 0.0)) == 1
            assert all(tensor.to_local().eq(1).all() for tensor in state["model"].values())
            results.add(f"{label}: metadata that a rank reads, MB", sum(metadata) / 1e6, at_most=20)


def requests_for_a_save(server, folder, keep):
    """Fill a bucket with `keep` checkpoints, and return the requests of a later save there."""
    state = {"weight": torch.zeros(4)}
    with checkpace.Store(folder, distributed=False) as store:
        for step in range(keep):
            store.save(step, state)
    url = f"s3://{object_stores.BUCKET}/{keep}"
    with mock.patch.dict(os.environ, server.env):
        bucket, files = open_location(url, None, 60), list(filter(Path.is_file, folder.rglob("*")))
        in_parallel(lambda f: bucket.put(str(f.relative_to(folder)), f.read_bytes()), files, 8)
    with (
        proxy_to(server.port) as proxy,
        mock.patch.dict(os.environ, server.env | {"AWS_ENDPOINT_URL": proxy.url}),
        checkpace.Store(url, keep=keep, distributed=False) as store,
    ):
        store.restore(state)
        for step in range(keep, keep + 3):
            proxy.requests.clear()
            store.save(step, state)
            store.wait()
        return [request.path for request in proxy.requests]


def many_kept(results, folder):
    (folder / "server").mkdir()
    with object_stores.seaweed(folder / "server") as server:
        few, many = (requests_for_a_save(server, folder / str(n), n) for n in (10, 1000))
    later_pages = sum("continuation-token" in path for path in many)
    results.add("requests for a save, 10 kept", len(few))
    results.add(
        "1,000 kept: first pages and other requests", len(many) - later_pages, at_most=len(few)
    )
    results.add("1,000 kept: second pages of listings", later_pages)


def run(results: Results):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
        stack.callback(dist.destroy_process_group)
        many_ranks(results, folder / "fsdp", "FSDP", copies=1)
        many_ranks(results, folder / "hsdp", "HSDP, 128 copies", copies=128)
        if object_stores.weed():
            many_kept(results, folder)
        else:
            results.skip("requests for a save", "SeaweedFS is not installed")
