"""One model of a checkpoint as a single safetensors file, a batch of tensors at a time."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from checkpace._checkpoints.layout import Damaged
from checkpace._core.documents.checkpoints import Exported
from checkpace._core.errors import InputError, quote
from checkpace._core.files import replacing
from checkpace._core.wording import counted, listing
from checkpace._store import shards
from checkpace._store.loading import Loader
from checkpace._store.manifest import Manifest
from checkpace._store.memory import Buffer
from checkpace._store.models import Model, models_in
from checkpace._store.names import MANIFEST
from checkpace._store.resizing import is_under, really_differ
from checkpace._store.shards import Item
from checkpace._store.source import Source
from checkpace._store.state import weights
from checkpace._store.state.holdings import Holdings
from checkpace._store.state.leaves import dtype_named
from checkpace._store.state.tensors import bits_dtype

_BATCH_BYTES = 256 * 2**20


def export(
    source: Source, part: str | None, target: Path, progress: Callable[[int, int], None]
) -> Exported:
    manifest = source.manifest
    models, holdings = _read_records(source)
    part = _choose(models, part, manifest.step)
    _refuse_weights_that_differed(source, holdings, part)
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


def _read_records(source: Source) -> tuple[dict[str, Model], Holdings]:
    """Find the models, each with the entries of every rank, as a pipeline's stages need."""
    manifest = source.manifest
    models: dict[str, Model] = {}
    holdings = Holdings()
    for rank in range(manifest.world_size):
        record = source.record(rank)
        for path, entries in models_in(record, rank).items():
            known = {name for name, _ in models.setdefault(path, [])}
            models[path] += [(name, key) for name, key in entries if name not in known]
        holdings.absorb(Holdings.of(rank, record, manifest.tensors))
        if not manifest.differed and not any(spot.personal for spot in holdings.tensors):
            break
    return models, holdings


def _refuse_weights_that_differed(source: Source, holdings: Holdings, part: str) -> None:
    """With no running model to ask, a parameter is known by the optimizer that trained it."""
    trained = {label for saved in holdings.optimizers.values() for label in saved.parameters}
    untrained: weights.Role | None = None
    if any(is_under(str(label), part) for label in trained):
        # The rest are buffers or frozen layers, which only their names tell apart.
        untrained = "buffer"
    suspects = []
    for tensor in holdings.tensors.values():
        if len(tensor.keys) > 1 and is_under(tensor.name, part):
            # That it was kept for each rank is no excuse here: the file has room for one version.
            shared = replace(tensor, spot=tensor.spot._replace(personal=False))
            role: weights.Role | None = "parameter" if tensor.name in trained else untrained
            if weights.is_weight(shared, role, beside_a_model=False):
                suspects.append(tensor)
    if any(really_differ(source, tensor.keys) for tensor in suspects):
        ranks = counted(source.manifest.world_size, "rank")
        raise InputError(
            f"The {ranks} that saved step {source.manifest.step} held different values for "
            f"{listing([tensor.name for tensor in suspects], 4)}, and nothing says how those fit "
            f"together. Restore it on {ranks}, join the model there, and save that."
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
