"""One model of a checkpoint as a single safetensors file, a batch of tensors at a time."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

import torch

from checkpace._core.documents.checkpoints import Exported
from checkpace._core.errors import InputError, quote
from checkpace._core.files import replacing
from checkpace._core.wording import listing
from checkpace._store import shards
from checkpace._store.loading import Loader
from checkpace._store.manifest import Damaged, Manifest
from checkpace._store.memory import Buffer
from checkpace._store.models import Model, models_in
from checkpace._store.names import MANIFEST
from checkpace._store.shards import Item
from checkpace._store.source import Source
from checkpace._store.state.leaves import dtype_named
from checkpace._store.state.tensors import bits_dtype

_BATCH_BYTES = 256 * 2**20


def export(
    source: Source, part: str | None, target: Path, progress: Callable[[int, int], None]
) -> Exported:
    manifest, record = source.manifest, source.record(0)
    models = models_in(record)
    part = _choose(models, part, manifest.step)
    names = Counter([shards.METADATA, *(name for name, _ in models[part])])
    if taken := [name for name, times in names.items() if times > 1]:
        raise InputError(
            f"In safetensors, the name {quote(taken[0])} of {part} would stand for two things. "
            "Restore the model, and rename that."
        )
    keys = {name: key for name, key in models[part] if key is not None}
    items = [_item(manifest, name, key) for name, key in keys.items()]
    if odd := [f"{item.key} ({item.dtype})" for item in items if not item.is_native]:
        raise InputError(
            f"safetensors has no dtype for {listing(odd)}. Restore the model, and convert it."
        )
    shard = shards.lay_out(items)
    with replacing(target) as file:
        file.write(shard.header)
        for batch in shards.batches((item for item, _ in shard.places), _BATCH_BYTES):
            file.write(_read(source, [(keys[item.key], item) for item in batch]))
            progress(file.tell(), shard.bytes)
    return Exported(
        file=str(target),
        step=manifest.step,
        part=part,
        tensors=len(items),
        bytes=shard.bytes,
        left_out=tuple(name for name, key in models[part] if key is None),
    )


def _item(manifest: Manifest, name: str, key: str) -> Item:
    if (stored := manifest.tensors.get(key)) is None:
        raise Damaged(f"{MANIFEST} lacks the tensor {quote(key)}")
    item = Item(name, stored.dtype, stored.item_bytes, stored.shape)
    if item.is_native and dtype_named(item.dtype).itemsize != item.item_bytes:
        raise Damaged(f"{MANIFEST} gives {quote(key)} a size that no {item.dtype} has")
    return item


def _read(source: Source, batch: list[tuple[str, Item]]) -> memoryview:
    buffer = Buffer(sum(item.bytes for _, item in batch))
    targets, end = [], 0
    for key, item in batch:
        if item.bytes:
            memory = buffer.view[end : (end := end + item.bytes)]
            tensor = torch.frombuffer(memory, dtype=bits_dtype(item.item_bytes))
            targets.append((key, tensor.view(item.sizes)))
    Loader(source, targets).load(others_read=False)
    return buffer.view[:end]


def _choose(models: dict[str, Model], part: str | None, step: int) -> str:
    if part is None and len(models) == 1:
        return next(iter(models))
    if (wanted := part or "model") in models:
        return wanted
    if not models:
        raise InputError(f"Step {step} holds no module and no mapping of tensors to export.")
    raise InputError(
        f"Step {step} holds no model named {quote(wanted)}. Choose from {listing(models)} with "
        "--part."
    )
