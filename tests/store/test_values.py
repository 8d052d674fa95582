"""Every kind of value comes back as it was."""

import collections
import json
import random
import sys
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from transformers import GPT2Config

import checkpace
from checkpace import InputError, RestoreError
from tests.store.values import PLAIN, Progress
from tests.support.training import frozen, shard_of

QUANTIZED = [torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4]
DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - set(QUANTIZED),
    key=str,
)


def noise(dtype, *shape):
    top = 2 if dtype == torch.bool else 256
    data = torch.randint(top, (*shape, dtype.itemsize), dtype=torch.uint8)
    return data.view(dtype).squeeze(-1)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_in_place_and_anew(round_trip, location):
    saved = {str(dtype): [noise(dtype, 3, 5), noise(dtype)] for dtype in DTYPES}
    into = {str(dtype): [noise(dtype, 3, 5), noise(dtype)] for dtype in DTYPES}
    first = into["torch.bfloat16"][0]
    round_trip({"old": saved, "new": saved}, both := {"old": into, "new": None})
    assert frozen(both) == frozen({"old": saved, "new": saved})
    assert both["old"]["torch.bfloat16"][0] is first
    # The library reads the file: the dtypes that it knows as themselves, the others as bytes.
    read = load_file(shard_of(location, 7))
    for dtype in DTYPES:
        assert frozen(read[f"old.{dtype}.0"])[2] == frozen(saved[str(dtype)][0])[2]
    assert frozen(read["old.torch.bfloat16.0"]) == frozen(first)


def test_views_on_either_side(round_trip):
    def views():
        base, phases = torch.randn(6, 8, 4, 2), torch.randn(4, dtype=torch.complex64)
        return {
            "transposed": base.clone().transpose(0, 2),
            "strided": base.clone()[1::2, :, 1],
            "offset": base.clone()[3],
            "channels_last": base.contiguous(memory_format=torch.channels_last),
            "expanded": torch.randn(3).expand(4, 3),
            "conjugate": phases.conj(),
            "negated": phases.clone().conj().imag,
            "empty": torch.zeros(0, 5),
            "large": torch.randn(1500, 1500).t(),
            "grad": torch.randn(3, requires_grad=True),
        }

    saved, into = views(), views()
    before = dict(into)
    assert frozen(round_trip(saved, into)) == frozen(saved)
    assert all(into[key] is before[key] for key in ("transposed", "strided", "large", "grad"))


def test_a_view_takes_only_its_own_bytes(location):
    with checkpace.Store(location) as store:
        assert store.save(1, {"row": torch.zeros(1000, 1000)[3]}).wait().bytes < 50_000


def test_tied_tensors_are_stored_once_and_come_back_tied(round_trip, location):
    weight = torch.randn(100_000)
    into = round_trip({"pair": [weight, weight.detach()]}, {"pair": None})
    assert into["pair"][0] is into["pair"][1]
    assert shard_of(location, 7).stat().st_size < 1.1 * weight.nbytes


def test_tensors_tied_only_in_the_checkpoint_both_get_the_values(round_trip):
    weight = torch.randn(5)
    into = round_trip({"a": weight, "b": weight}, {"a": torch.zeros(5), "b": torch.zeros(5)})
    assert frozen(into) == frozen({"a": weight, "b": weight})


def test_tensors_tied_only_now_are_refused(round_trip):
    zeros = torch.zeros(5)
    with pytest.raises(RestoreError, match="b is tied to a, and was saved apart"):
        round_trip({"a": torch.randn(5), "b": torch.randn(5)}, {"a": zeros, "b": zeros})


def test_keys_that_would_collide(round_trip):
    def state():
        keys = ("a.b", "x@0", "x_0", "__metadata__")
        inner = {key: torch.randn(2) for key in (1, "1", "b", "\udc80", "?")}
        return {"a": inner} | {key: torch.randn(2) for key in keys}

    saved = state()
    assert frozen(round_trip(saved, state())) == frozen(saved)


@pytest.mark.filterwarnings("ignore")
def test_sparse_and_quantized_tensors(round_trip):
    dense = torch.randn(4, 8).relu()
    scales, zeros = torch.rand(4) + 0.1, torch.arange(4)
    sparse = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))]
    sparse.append(torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,)))
    quantized = [torch.quantize_per_tensor(dense, 0.1, 1, dtype) for dtype in QUANTIZED]
    quantized.append(torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8))
    into = round_trip({"s": sparse, "q": quantized}, {"s": None, "q": None})
    for was, now in zip(sparse, into["s"], strict=True):
        assert was.layout == now.layout
        assert torch.equal(was.to_dense(), now.to_dense())
    for was, now in zip(quantized, into["q"], strict=True):
        assert (was.dtype, was.qscheme()) == (now.dtype, now.qscheme())
        assert torch.equal(was.int_repr(), now.int_repr())
    assert torch.equal(quantized[-1].dequantize(), into["q"][-1].dequantize())


# The sample of version 1 holds these, so new values need a list of their own.


def test_plain_values(round_trip):
    into = round_trip({"all": PLAIN}, {"all": None})
    for was, now in zip(PLAIN, into["all"], strict=True):
        assert frozen(now) == frozen(was)
    assert into["all"][18]["new"] == []
    assert into["all"][19].maxlen == 5


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
TENSORS = st.builds(
    lambda dtype, shape: noise(dtype, *shape),
    st.sampled_from([torch.bool, torch.int8, torch.bfloat16, torch.int64, torch.complex128]),
    st.lists(st.integers(1, 4), max_size=3),
)
TREES = st.recursive(
    LEAVES | TENSORS,
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=20,
)


@given(TREES)
def test_any_tree(tree):
    with tempfile.TemporaryDirectory() as folder, checkpace.Store(folder) as store:
        store.save(0, {"tree": tree})
        assert store.restore(into := {"tree": None}) == 0
    assert frozen(into["tree"]) == frozen(tree)


def test_containers_change_in_place(round_trip):
    history, counts, array, progress = [0], collections.Counter(z=9), np.zeros(3), Progress()
    saved = {"h": [1, 2], "c": collections.Counter(a=1), "a": np.ones(3), "p": Progress(4, 0.1)}
    round_trip(saved, {"h": history, "c": counts, "a": array, "p": progress})
    assert (history, counts, array.sum(), progress) == ([1, 2], {"a": 1}, 3, Progress(4, 0.1))


def test_one_list_in_two_places_takes_two_values(round_trip):
    assert round_trip({"a": [[1], [2]]}, {"a": [[]] * 2}) == {"a": [[1], [2]]}


def test_generators(round_trip):
    def generators(seed):
        numpy = [np.random.default_rng(seed), np.random.Generator(np.random.Philox(seed))]
        legacy = np.random.RandomState(seed)
        return [torch.Generator().manual_seed(seed), random.Random(seed), *numpy, legacy]

    def draws(made):
        first = torch.rand(1, generator=made[0]).item()
        return [first, made[1].gauss(), *(generator.standard_normal() for generator in made[2:])]

    saved, mine = generators(1), generators(2)
    draws(saved)
    into = round_trip({"old": saved, "new": saved}, {"old": list(mine), "new": None})
    assert draws(mine) == draws(into["new"]) == draws(saved)


@pytest.mark.parametrize("skip", [[], ["rng"]])
def test_the_process_generators_come_back_unless_skipped(location, skip):
    def draws():
        return torch.rand(1).item(), random.random(), np.random.random()  # noqa: NPY002

    with checkpace.Store(location) as store:
        store.save(1, {})
        after_the_save = draws()
        store.restore({}, skip=skip)
    assert (draws() == after_the_save) != bool(skip)


def endless():
    items = []
    items += [items, items]
    return items


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("value", "problem"),
    [
        (object(), "'part.inner' is of type object, which only pickle"),
        (lambda: 1, "is of type function"),
        (np.array([None]), "NumPy dtype object"),
        (torch.zeros(1, device="meta"), "meta device"),
        (torch.utils.data.DataLoader([1]), "Use a StatefulDataLoader"),
        ({torch.zeros(1): 1}, "Tensor for a key"),
        (endless(), "holds itself"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (2,)), "is a Wrapper"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_be_saved_is_named_at_once(location, value, problem):
    with checkpace.Store(location) as store:
        with pytest.raises(InputError, match=problem):
            store.save(1, {"part": {"inner": value}})
        store.save(2, {"fine": 1}).wait()
    assert [checkpoint.step for checkpoint in checkpace.checkpoints(location).checkpoints] == [2]


def test_a_class_that_is_not_loaded_is_not_imported(location, tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text("import enum\nColour = enum.Enum('Colour', 'RED')\n")
    monkeypatch.syspath_prepend(tmp_path)
    with checkpace.Store(location) as store:
        store.save(1, {"colour": __import__("elsewhere").Colour.RED})
        del sys.modules["elsewhere"]
        with pytest.raises(RestoreError, match=r"elsewhere\.Colour, which is not loaded"):
            store.restore({"colour": None})
    assert "elsewhere" not in sys.modules


def test_every_file_is_strict_json_or_safetensors(round_trip, location):
    round_trip({"all": PLAIN}, {"all": None})
    for path in location.glob("*/*"):
        if path.suffix == ".json":
            assert json.loads(path.read_text("utf-8"), parse_constant=pytest.fail)
        else:
            assert load_file(path)


def test_a_configuration_keeps_what_is_outside_its_fields(round_trip):
    saved = GPT2Config(temperature_of_mine=0.3, attn_implementation="eager")
    into = round_trip({"a": saved, "b": saved}, {"a": GPT2Config(), "b": None})
    assert vars(into["a"]) == vars(into["b"]) == vars(saved)


def test_classes_that_their_module_does_not_name(round_trip):
    renamed = collections.namedtuple("Transition", "reward")
    buffer = round_trip({"buffer": [renamed(1)]}, {"buffer": []})["buffer"]
    assert (type(buffer[0]), buffer) == (renamed, [(1,)])


def test_nested_defaultdicts_keep_their_factories(round_trip):
    def counts():
        return collections.defaultdict(lambda: collections.defaultdict(lambda: 0.5))

    (saved := counts())["a"]["b"] += 1
    into = round_trip({"counts": saved}, {"counts": counts()})["counts"]
    assert (into["a"]["b"], into["a"]["new"]) == (1.5, 0.5)
