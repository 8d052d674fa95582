"""The hashes that tell replicas apart. The one for GPUs runs on any device, and so is run here."""

import pytest
import torch
from xxhash import xxh3_128_digest

from checkpace._store.hashing import hash_all, hash_on_device, hash_on_host
from tests.store.helpers import lookalikes, noise

HASHES = pytest.mark.parametrize("hashed", [hash_on_host, hash_on_device])


@HASHES
def test_rearranged_bits_hash_differently(hashed):
    assert not [name for name, (a, b) in lookalikes().items() if hashed(a) == hashed(b)]


@HASHES
def test_one_bit_counts_wherever_it_is(hashed):
    data = torch.zeros(2**24 + 2**16 + 5, dtype=torch.uint8)
    seen = {hashed(data)}
    places = [0, 3, 7, 2**16 - 1, 2**16, 2**24 - 1, 2**24, -6, -5, -1]
    for place in places:
        data[place] = 128
        seen.add(hashed(data))
        data[place] = 0
    assert len(seen) == 1 + len(places)


@HASHES
def test_equal_values_hash_alike_however_they_lie_in_memory(hashed):
    base = noise(300, 400)
    views = [
        base.t(),
        base[::2, 3],
        base[0, 0],
        base[:0],
        base[0].expand(90, 400),
        base.bfloat16().flatten()[1:],
        (base > 0).flatten()[3:],
        torch.complex(base, base).to(torch.complex128).conj(),
    ]
    for view in views:
        plain = view.resolve_conj().clone(memory_format=torch.contiguous_format)
        assert hashed(view) == hashed(plain)


def test_tensors_in_host_memory_get_xxh3():
    named = {str(size): noise(size) for size in (0, 1, 1000, 2**18, 2**19 + 1)}
    assert hash_all(named) == {k: xxh3_128_digest(t.numpy().tobytes()) for k, t in named.items()}
