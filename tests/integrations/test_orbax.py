"""The Orbax policy, on real Orbax: in this process, and as jobs of one process or two."""

import os
import re
import resource
import shutil
import subprocess
import sys
import textwrap
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import checkpace
from checkpace import DivergedError, InputError, RestoreError, SaveError
from checkpace.integrations.orbax import SavePolicy
from tests.support.jobs import after_a_new_save, example, records, weights
from tests.support.mounts import caching_mount
from tests.support.object_stores import BUCKET, free_ports
from tests.support.services import require

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[1] / "samples/orbax-v1"
POLICIES = ocp.checkpoint_managers.preservation_policy


def state(value, size=4):
    return {"w": np.full(size, value, "f4")}


def save(policy, step, tree=None, **more):
    tree = state(step) if tree is None else tree
    return policy.manager.save(step, args=ocp.args.StandardSave(tree), **more)


def restore(policy, step, size=4):
    return policy.manager.restore(step, args=ocp.args.StandardRestore(state(0, size)))["w"][0]


def train(folder, until, start=None, offset=0, **options):
    """Follow the manual's loop, in which step N holds N and `offset`. Give the resumed value."""
    with SavePolicy(folder, **{"every": "1 step", **options}) as policy:
        start = policy.latest() if start is None else start
        resumed = None if start is None else restore(policy, start)
        for step in range((start or 0) + 1, until + 1):
            save(policy, step, state(step + offset), metrics={"loss": abs(step - 2)})
    return resumed


def statuses(folder, **options):
    return [(c.step, c.status) for c in checkpace.checkpoints(folder, **options).checkpoints]


def steps(folder):
    return [step for step, _ in statuses(folder)]


def stock(folder, **options):
    """Give what Orbax alone lists, with the value that it restores from each step."""
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(**options)) as manager:
        args = ocp.args.StandardRestore(state(0))
        return {step: manager.restore(step, args=args)["w"][0] for step in manager.all_steps()}


def files(folder):
    found = (path for path in folder.rglob("*") if path.name != ".checkpace-lock")
    return {path: path.read_bytes() for path in found if path.is_file()}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@contextmanager
def held_commit():
    """Yield options under which Orbax writes a save and then waits, and the two events of that."""
    written, go_on = threading.Event(), threading.Event()
    waiting = ocp.AsyncOptions(post_finalization_callback=lambda: (written.set(), go_on.wait(60)))
    try:
        yield {"async_options": waiting}, written, go_on
    finally:
        go_on.set()


@contextmanager
def files_limited_to(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=["cpu", "accelerator"])
def any_device(request, monkeypatch):
    """Scan the CPU's arrays in their own way, and then in the way of an accelerator's."""
    if request.param == "accelerator":
        monkeypatch.setattr("checkpace.integrations._orbax_trees._is_a_cpu", lambda _: False)


def test_a_flipped_bit_in_any_file_falls_back(tmp_path):
    train(tmp_path, 2)
    for path, data in files(tmp_path / "2").items():
        if path.name != "checkpace-complete.json":
            flip(path)
            assert statuses(tmp_path, verify=True) == [(1, "verified"), (2, "damaged")]
            assert train(tmp_path, 0) == 1
            path.write_bytes(data)
    assert train(tmp_path, 0) == 2


def test_a_damaged_step_is_refused_by_name_and_saved_again(tmp_path):
    train(tmp_path, 2)
    flip(tmp_path / "2/_CHECKPOINT_METADATA")
    with pytest.raises(RestoreError, match="does not match its checksum"):
        train(tmp_path, 0, start=2)
    train(tmp_path, 2, offset=10)
    assert stock(tmp_path) == {1: 1, 2: 12}


def test_a_save_is_committed_in_the_background_and_a_look_does_not_harm_it(tmp_path):
    train(tmp_path, 1)
    with (
        held_commit() as (options, written, go_on),
        SavePolicy(tmp_path, every="1 step", manager_options=options) as job,
    ):
        restore(job, 1)
        assert save(job, 2)
        assert written.wait(60)
        assert train(tmp_path, 0, manager_options={"cleanup_tmp_directories": True}) == 1
        assert stock(tmp_path) == {1: 1}
        assert [record["step"] for record in records(tmp_path / "ledger", "saved")] == [1]
        go_on.set()
        save(job, 3)
    assert statuses(tmp_path, verify=True) == [(step, "verified") for step in (1, 2, 3)]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_older_job_cannot_commit_the_step_that_a_newer_one_saved(tmp_path, in_place):
    kind = {"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath} if in_place else {}
    train(tmp_path, 1, manager_options=kind)
    with held_commit() as (options, written, go_on):
        older = SavePolicy(tmp_path, every="1 step", manager_options=options | kind)
        restore(older, 1)
        save(older, 2)
        assert written.wait(60)
        train(tmp_path, 2, offset=10, manager_options=kind)
        go_on.set()
        with pytest.raises(SaveError, match="A newer writer"):
            older.close()
    assert train(tmp_path, 0, manager_options=kind) == 12
    assert statuses(tmp_path, verify=True) == [(1, "verified"), (2, "verified")]


def test_an_older_job_that_is_refused_leaves_the_newer_ones_save_in_place(tmp_path):
    kind = {"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath}
    older = SavePolicy(tmp_path, every="2 steps", manager_options=kind)
    save(older, 1)
    with (
        held_commit() as (options, written, go_on),
        SavePolicy(tmp_path, every="1 step", manager_options=options | kind) as newer,
    ):
        save(newer, 2)
        assert written.wait(60)
        with pytest.raises(SaveError, match="A newer writer"), older:
            save(older, 2)
        go_on.set()
    assert stock(tmp_path, **kind) == {2: 2}


@pytest.mark.parametrize(
    ("array", "dtype", "poison"),
    [(np.full, "f4", np.nan), (jnp.full, jnp.bfloat16, np.nan), (jnp.full, "f4", np.inf)],
)
def test_divergence_stops_the_run_and_keeps_the_good(tmp_path, any_device, array, dtype, poison):
    def diverge():
        with SavePolicy(tmp_path, every="1 step", keep=2) as policy:
            for step in range(1, 9):
                moment = array(4, poison if step > 3 else 0, dtype)
                save(policy, step, state(step) | {"moment": moment})

    with pytest.raises(DivergedError, match=r"by step 4: .* in moment.* is step 3"):
        diverge()
    assert statuses(tmp_path) == [(2, "complete"), (3, "complete"), (4, "diverged")]
    with SavePolicy(tmp_path, every="1 step") as policy:
        assert (policy.latest(), policy.manager.latest_step()) == (3, 3)
        assert policy.manager.restore(None)["w"][0] == 3
        assert policy.manager.restore(4)["w"][0] == 4


def test_a_first_step_that_diverges_is_not_taken_for_a_mask(tmp_path):
    policy = SavePolicy(tmp_path, every="1 step")
    save(policy, 1, state(np.nan) | {"mask": jnp.array([0, -np.inf])})
    with pytest.raises(DivergedError, match="no good checkpoint"):
        policy.close()
    with SavePolicy(tmp_path, every="1 step") as policy, pytest.raises(RestoreError):
        policy.latest()


def test_masks_and_metrics_are_no_divergence(tmp_path, any_device):
    for first in (1, 3):
        with SavePolicy(tmp_path, every="1 step") as policy:
            policy.latest()
            for step in (first, first + 1):
                late = np.nan if step > 1 else 0
                tree = state(step) | {
                    "mask": jnp.array([0, -np.inf if step > 1 else 0]),
                    "limits": jnp.array([np.inf, 1]),
                    "returns": np.array([step, np.nan]),
                    "metrics": {"per_class": jnp.array([late])},
                    "perplexity": jnp.array(late),
                    "key": jax.random.key(step),
                }
                items = {"state": ocp.args.StandardSave(tree), "log": ocp.args.JsonSave([late])}
                assert policy.manager.save(step, args=ocp.args.Composite(**items))
    assert statuses(tmp_path) == [(step, "complete") for step in (1, 3, 4)]


def test_the_next_step_may_donate_or_overwrite_what_is_being_saved(tmp_path, any_device):
    poison = jax.jit(lambda array: array * np.nan, donate_argnums=0)
    tree = {"on_device": jnp.ones(2**20), "on_host": np.ones(2**20, "f4")}
    with SavePolicy(tmp_path, every="1 step") as policy:
        save(policy, 1, tree)
        poison(tree["on_device"])
        tree["on_host"][:] = np.nan
    assert statuses(tmp_path) == [(1, "complete")]


def test_history_milestones_and_pins_outlive_the_last_few(tmp_path):
    train(tmp_path / "default", 5)
    assert steps(tmp_path / "default") == [1, 4, 5]
    train(tmp_path, 4, keep=1, keep_every="3 steps")
    checkpace.checkpoints(tmp_path, pin=4)
    train(tmp_path, 7, keep=1)
    assert stock(tmp_path) == {1: 1, 3: 3, 4: 4, 7: 7}


@pytest.mark.parametrize("by_name", [False, True])
def test_a_rollback_sticks(tmp_path, by_name):
    train(tmp_path, 4, keep=4)
    if by_name:
        train(tmp_path, 0, start=1)
        assert train(tmp_path, 0) == 4
        # It takes one step, and ends before its first save.
        train(tmp_path, 2, start=1, every="100 steps")
    else:
        checkpace.checkpoints(tmp_path, rollback=1)
    assert statuses(tmp_path) == [(1, "complete"), *((n, "rolled_back") for n in (2, 3, 4))]
    assert train(tmp_path, 2, offset=10) == 1
    assert train(tmp_path, 0) == stock(tmp_path)[2] == 12
    checkpace.checkpoints(tmp_path, rollback=4)
    assert train(tmp_path, 0) == 4


def test_a_restore_in_mid_run_is_a_rollback_only_if_training_goes_back(tmp_path):
    with SavePolicy(tmp_path, every="1 step", keep=9) as policy:
        for step in (1, 2, 3):
            save(policy, step)
        restore(policy, 1)
        save(policy, 4)
        assert policy.latest() == 4
        restore(policy, 2)
        assert save(policy, 3, state(13))
        assert policy.latest() == 3
        assert policy.manager.all_steps() == [1, 2, 3]
    assert train(tmp_path, 0) == 13


@pytest.mark.parametrize(
    ("script", "said"),
    [
        (lambda policy: restore(policy, policy.latest(), 8), r"w is \[8\] and was \[4\]"),
        (lambda policy: save(policy, policy.latest() + 1, {"v": np.ones(4)}), "is v and was w"),
        (lambda policy: save(policy, 1), "without having resumed"),
        (lambda policy: save(policy, 500), "without having resumed"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(tmp_path, script, said):
    train(tmp_path, 2)
    before = files(tmp_path)
    with pytest.raises(InputError, match=said), SavePolicy(tmp_path, every="1 step") as policy:
        script(policy)
    assert files(tmp_path) == before


def test_settings_from_lets_the_shapes_change(tmp_path):
    train(tmp_path, 1)
    with SavePolicy(tmp_path, every="1 step", settings_from="script") as policy:
        restore(policy, 1, size=8)
        save(policy, 2, state(2, size=8))
    with SavePolicy(tmp_path, every="1 step") as policy:
        assert restore(policy, 2, size=8) == 2


def test_an_array_that_grows_is_no_other_run(tmp_path):
    for _ in range(3):
        with SavePolicy(tmp_path, every="1 step") as policy:
            if start := policy.latest() or 0:
                restore(policy, start, size=1)
            for step in (start + 1, start + 2):
                save(policy, step, state(step, size=step))
    assert steps(tmp_path)[-1] == 6


def test_a_standing_notice_trains_and_prunes_nothing(tmp_path):
    train(tmp_path, 3, keep=3)
    (stop := tmp_path / "STOP").touch()
    options = {"every": "1 step", "keep": 1, "stop_file": stop}
    with pytest.raises(SystemExit, match="75"):
        SavePolicy(tmp_path, **options)
    with SavePolicy(tmp_path, exit_on_notice=False, **options) as policy:
        assert policy.should_stop
        assert not save(policy, policy.latest() + 1, force=True)
    assert steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_failed_save_is_tried_again_and_the_last_one_raises(tmp_path, caplog, is_async):
    tree = {"w": np.random.default_rng(0).random(2**20)}
    options = {"enable_async_checkpointing": is_async}
    with SavePolicy(tmp_path, every="1 step", manager_options=options) as policy:
        with files_limited_to(2**22):
            save(policy, 1, tree)
            assert policy.latest() is None
        save(policy, 2, tree)
        assert policy.latest() == 2
        with files_limited_to(2**22), pytest.raises(SaveError, match="Step 3 was not saved"):
            _ = save(policy, 3, tree, force=True), policy.close()
    assert "save_failed" in caplog.text
    assert statuses(tmp_path, verify=True) == [(2, "verified")]


def test_a_place_that_cannot_be_written_is_refused_at_opening(tmp_path):
    with files_limited_to(0), pytest.raises(InputError, match="Cannot write checkpoints"):
        SavePolicy(tmp_path, every="1 step")


def test_a_read_only_policy_writes_nothing(tmp_path):
    train(tmp_path, 2)
    assert train(tmp_path, 4, manager_options={"read_only": True}) == 2
    assert (steps(tmp_path), len(records(tmp_path / "ledger", "launch"))) == ([1, 2], 1)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"step_prefix": "run2", "step_format_fixed_length": 4}, [5]),
        ({"step_name_format": ocp.step.standard_name_format(step_prefix="at")}, [5]),
        ({"temporary_path_class": ocp.path.atomicity.CommitFileTemporaryPath}, [5]),
        ({"enable_async_checkpointing": False, "keep_period": 2}, [2, 4, 5]),
        ({"best_fn": lambda metrics: metrics["loss"], "best_mode": "min"}, [2, 5]),
        ({"preservation_policy": POLICIES.EveryNSteps(3)}, [3, 5]),
        ({"todelete_subdir": "old"}, [5]),
    ],
)
def test_the_managers_options_keep_their_meaning(tmp_path, options, kept):
    train(tmp_path, 3, keep=1, manager_options=options)
    assert train(tmp_path, 5, keep=1, manager_options=options) == 3
    assert stock(tmp_path, **options) == {step: step for step in kept}
    assert statuses(tmp_path, verify=True) == [(step, "verified") for step in kept]
    with SavePolicy(tmp_path, every="1 step", manager_options=options) as policy:
        assert policy.manager.best_step() == (2 if "best_fn" in options else 5)
    if "todelete_subdir" in options:
        assert list(stock(tmp_path / "old")) == [1, 2, 3, 4]


def test_a_folder_with_no_markers_resumes_and_is_pruned_only_by_good_checkpoints(tmp_path):
    folder = Path(shutil.copytree(SAMPLE, tmp_path / "run"))
    shutil.copytree(folder / "6", folder / "8.orbax-checkpoint-tmp")
    assert statuses(folder, verify=True) == [(4, "complete"), (6, "complete"), (8, "incomplete")]
    with pytest.raises(DivergedError, match="is step 6"), SavePolicy(folder, every="2 steps") as p:
        _ = restore(p, p.latest()), save(p, 7), save(p, 8, state(np.nan))
    assert steps(folder) == [4, 6, 8]
    assert train(folder, 7, keep=2) == 6
    assert steps(folder) == [6, 8, 7]
    train(folder, 9, keep=2)
    assert stock(folder) == {8: 8, 9: 9}


def test_a_diverged_checkpoint_with_no_marker_is_refused_until_it_is_rolled_back(tmp_path):
    with ocp.CheckpointManager(tmp_path) as manager:
        for step, value in ((1, 1), (2, np.nan)):
            manager.save(step, args=ocp.args.StandardSave(state(value)))
    with pytest.raises(DivergedError, match="step 2 had already diverged"):
        train(tmp_path, 4, offset=np.nan)
    checkpace.checkpoints(tmp_path, rollback=1)
    assert train(tmp_path, 2) == 1


def test_hosts_that_cache_names_take_turns(tmp_path):
    (server := tmp_path / "server").mkdir()
    with caching_mount(server, tmp_path / "a") as a, caching_mount(server, tmp_path / "b") as b:
        train(a / "run", 2)
        assert not (a / "run/3").exists()
        assert train(b / "run", 3, start=1, offset=10) == 1
        assert train(a / "run", 0, start=2) == 12
        assert train(a / "run", 4) == 13
        assert train(b / "run", 0) == 4


def script(tmp_path, text):
    head = """
        import os, resource, sys, time
        import jax, numpy as np, orbax.checkpoint as ocp
        from checkpace.integrations.orbax import SavePolicy
        folder = sys.argv[1]
    """
    (path := tmp_path / "script.py").write_text(textwrap.dedent(head) + textwrap.dedent(text))
    return path


def test_a_full_disk_makes_room_even_for_the_last_save(tmp_path):
    mount = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=10m none "$0" && exec "$@"']
    can_mount = shutil.which("unshare") and not subprocess.call([*mount, tmp_path, "true"])
    require(can_mount, "a small disk needs root, to mount it")
    text = """
        import checkpace
        with SavePolicy(folder, every="1 step", keep=5) as policy:
            for step in range(1, 5):
                tree = {"w": np.random.default_rng(step).integers(256, size=2**22, dtype="u1")}
                policy.manager.save(step, args=ocp.args.StandardSave(tree), force=step == 4)
        print([(c.step, c.status) for c in checkpace.checkpoints(folder, verify=True).checkpoints])
    """
    (disk := tmp_path / "disk").mkdir()
    with example(script(tmp_path, text), disk, under=[*mount, disk]) as job:
        assert "[(3, 'verified'), (4, 'verified')]" in job.end()


def test_a_bucket_takes_over_from_orbax_alone_and_falls_back_and_rolls_back(tmp_path, gs):
    text = """
        import fsspec
        from orbax.checkpoint._src.path import gcs_utils
        from tests.integrations.test_orbax import state, statuses, stock, train

        # Orbax would ask a service that has no emulator what kind of bucket this is.
        gcs_utils._get_bucket_info = lambda _: gcs_utils._BucketInfo()
        fsspec.config.conf["gcs"] = fsspec.config.conf["gs"] = {"token": "anon"}
        with ocp.CheckpointManager(folder) as manager:
            manager.save(1, args=ocp.args.StandardSave(state(1)))
        assert train(folder, 3, keep=2) == 1
        assert statuses(folder, verify=True) == [(2, "verified"), (3, "verified")]
        bucket, path = fsspec.filesystem("gcs"), f"{folder}/3/default/_METADATA"
        bucket.pipe(path, bucket.cat(path).swapcase())
        assert train(folder, 4, offset=10, keep=3) == 2
        assert train(folder, 4, start=3, offset=20, keep=3) == 13
        assert train(folder, 6, keep=2) == 24
        bucket.invalidate_cache()
        assert stock(folder) == {5: 5, 6: 6}
    """
    env = {
        "TENSORSTORE_GCS_HTTP_URL": os.environ["STORAGE_EMULATOR_HOST"],
        "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
        "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path]),
    }
    with example(script(tmp_path, text), f"gs://{BUCKET}/orbax", **env) as job:
        job.end()


TWO_PROCESSES = """
    rank, port, fault = int(sys.argv[2]), sys.argv[3], sys.argv[4]
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("hosts",))
    jax.set_mesh(mesh)
    if rank:
        # This process scans its shards as an accelerator's are scanned.
        sys.modules["checkpace.integrations._orbax_trees"]._is_a_cpu = lambda _: False

    def tree(step):
        mine = np.random.default_rng([step, rank]).random(2**19, "f4")
        mine[0] = np.nan if (fault, rank, step) == ("diverge", 1, 5) else step
        sharding = jax.NamedSharding(mesh, jax.P("hosts"))
        return {"w": jax.make_array_from_process_local_data(sharding, mine)}

    with SavePolicy(folder, every="1 step", keep=2) as policy:
        if start := policy.latest() or 0:
            restored = policy.manager.restore(start, args=ocp.args.StandardRestore(tree(0)))
            print("resumed", np.asarray(restored["w"].addressable_data(0))[0])
        for step in range(start + 1, start + 4):
            limit = 2**20 if (fault, rank, step) == ("storage", 1, 2) else -1
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1))
            policy.manager.save(step, args=ocp.args.StandardSave(tree(step)))
            if fault == "crash":
                print("failing at", time.time(), flush=True)
                raise KeyError("the loop's own error")
            policy.manager.wait_until_finished()
"""


@contextmanager
def two_processes(tmp_path, fault, text=TWO_PROCESSES):
    path, (port,) = script(tmp_path, text), free_ports(1)
    with ExitStack() as stack:
        launch = (example(path, tmp_path / "run", rank, port, fault) for rank in (0, 1))
        yield [stack.enter_context(job) for job in launch]


def test_two_processes_outlive_a_failed_write_and_both_see_a_divergence(tmp_path):
    with two_processes(tmp_path, "storage") as jobs:
        for job in jobs:
            job.end()
    assert "File too large" in str(records(tmp_path / "run/ledger", "failure")[0])
    assert statuses(tmp_path / "run", verify=True) == [(1, "verified"), (3, "verified")]
    with two_processes(tmp_path, "diverge") as jobs:
        for job in jobs:
            assert "resumed 3.0" in job.end(1)
            assert "diverged by step 5" in job.output
    assert statuses(tmp_path / "run") == [(3, "complete"), (4, "complete"), (5, "diverged")]


def test_a_process_that_fails_does_not_wait_for_a_save_that_cannot_end(tmp_path):
    # The second process never finishes its write. JAX's own wait at exit is not ours to test.
    stuck = """
    import atexit
    atexit.register(os._exit, 1)
    if rank:
        ocp._src.futures.future.ChainedFuture.result = lambda *_, **__: time.sleep(600)
    def tree"""
    with two_processes(tmp_path, "crash", TWO_PROCESSES.replace("\n    def tree", stuck)) as jobs:
        failed = float(re.search(r"failing at (\S+)", jobs[0].end(1))[1])
        assert time.time() - failed < 30
        assert "the loop's own error" in jobs[0].output


def test_jax_stops_on_a_notice_and_resumes_to_the_same_weights(tmp_path):
    flags = ["--steps=2500", "--every=0.1s"]
    with example("with_jax.py", tmp_path / "stopped", *flags) as job:
        after_a_new_save(job, tmp_path / "stopped/ledger")
        job.process.terminate()
        job.end(75)
    expected = weights("with_jax.py", tmp_path / "whole", *flags)
    assert weights("with_jax.py", tmp_path / "stopped", *flags) == expected
    found = {record["type"]: record for record in records(tmp_path / "stopped/ledger")}
    assert found["restore"]["step"] == found["notice"]["step"]
    assert found["saved"]["durable_s"] > found["saved"]["blocked_s"] > 0
    # The last two, and the first as history.
    assert len(list(tmp_path.glob("stopped/[0-9]*"))) == 3


def test_an_orbax_commit_is_synced_before_it_prunes(tmp_path):
    require(shutil.which("strace"), "strace is not installed")
    watched = ["-e", "trace=fsync,/^(rename|unlink|rmdir)"]
    strace = ["strace", "-f", "--seccomp-bpf", "-y", "-o", tmp_path / "trace", *watched]
    weights("with_jax.py", tmp_path / "run", "--steps=4", "--every=1 step", under=strace)
    order = r'(?s)rename[^\n]*/run/4"(.*?)rename[^\n]*/run/2"'
    between = re.search(order, (tmp_path / "trace").read_text())[1]
    assert re.search(r"fsync\(\d+<[^>]*/run>", between)
