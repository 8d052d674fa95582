"""One model of a checkpoint as a single safetensors file, a batch of tensors at a time."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from checkpace._core.documents.checkpoints import Exported
from checkpace._core.errors import InputError, quote
from checkpace._core.files import replacing
from checkpace._core.wording import listing
from checkpace._store import shards
from checkpace._store.loading import Loader
from checkpace._store.memory import Buffer
from checkpace._store.shards import Item
from checkpace._store.source import Source
from checkpace._store.state.binder import tag_of
from checkpace._store.state.tensors import bits_dtype

_BATCH_BYTES = 256 * 2**20


def export(
    source: Source, part: str | None, target: Path, progress: Callable[[int, int], None]
) -> Exported:
    manifest, record = source.manifest, source.record(0)
    models = dict(found for name, node in record.state.items() for found in _models(node, (name,)))
    part = _choose(models, part, manifest.step)
    keys, left_out = {}, []
    for name, node in models[part].items():
        if tag_of(node) == "tensor":
            keys[name] = record.renamed.get(node["key"], node["key"])
        else:
            left_out.append(name)
    table = {name: manifest.tensors[key] for name, key in keys.items()}
    items = [Item(name, each.dtype, each.item_bytes, each.shape) for name, each in table.items()]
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
        left_out=tuple(left_out),
    )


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


def _models(node: Any, path: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each module, and each mapping of names to tensors, with its path."""
    if isinstance(node, list):
        node = {"$": "dict", "keys": range(len(node)), "items": node}
    if tag_of(node) in ("module", "object", "per_rank"):
        inner = node["value"]
        if node["$"] == "module":
            yield ".".join(path), dict(zip(inner["keys"], inner["items"], strict=True))
        else:
            yield from _models(inner, path)
    elif isinstance(node, dict) and "keys" in node:
        children = dict(zip(map(str, node["keys"]), node["items"], strict=True))
        if children and all(tag_of(each) == "tensor" for each in children.values()):
            yield ".".join(path), children
        for key, child in children.items():
            yield from _models(child, (*path, key))


def _choose(models: dict[str, Any], part: str | None, step: int) -> str:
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
