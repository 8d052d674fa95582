"""Choose one model of a checkpoint, and write it as a safetensors file or as a folder."""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec import Struct

from checkpace._checkpoints.layout import Damaged
from checkpace._core.documents.checkpoints import Exported
from checkpace._core.errors import InputError, quote
from checkpace._core.files import replacing, sync_folder, sync_tree
from checkpace._core.wording import counted, listing
from checkpace._store import shards
from checkpace._store.export import pretrained
from checkpace._store.loading import TensorLoader
from checkpace._store.manifest import Manifest, RankRecord
from checkpace._store.memory import Buffer
from checkpace._store.names import MANIFEST, record_file
from checkpace._store.reader import CheckpointReader
from checkpace._store.resizing import really_differ
from checkpace._store.shards import ShardEntry
from checkpace._store.state import weights
from checkpace._store.state.inventory import Inventory
from checkpace._store.state.leaves import dtype_named
from checkpace._store.state.modules import is_under
from checkpace._store.state.tensors import bits_dtype

_BATCH_BYTES = 256 * 2**20
_FILE_SUFFIXES = (".safetensors", ".st", ".pt", ".pth", ".bin")

Model = list[tuple[str, str | None]]
"""Each entry's name, and the key that it is stored under if it is a dense tensor."""


def export(
    reader: CheckpointReader, part: str | None, target: Path, progress: Callable[[int, int], None]
) -> Exported:
    """Export the model at the path `part` to `target`.

    With no `part`, it is the only model, or else the one named "model".
    """
    manifest = reader.manifest
    models, inventory = _read_records(reader)
    part = _choose_part(models, part, manifest.step)
    _refuse_weights_that_differed(reader, inventory, part)
    model = models[part]
    inner, description = _pretrained_in(reader, part, model, target)
    is_adapter = "adapters" in description
    if is_adapter and target.name == pretrained.ADAPTER_WEIGHTS:
        target = target.parent
    is_new_folder = not target.exists() and target.suffix not in _FILE_SUFFIXES
    if description and (target.is_dir() or is_new_folder):
        return _write_folder(reader, part, model, inner, description, target)
    if target.is_dir():
        raise InputError(
            f"--export {target} is not a file, and step {manifest.step} has no Transformers or "
            f"PEFT configuration for {part}. Name a file, like model.safetensors. If it is such a "
            f"model, put its {pretrained.CONFIG} or {pretrained.ADAPTER_CONFIG} in the folder."
        )
    has_adapter = is_adapter or any(".lora_A." in name for name, _ in model)
    if has_adapter and target.name == pretrained.WEIGHTS:
        raise InputError(
            f"{part} has a PEFT adapter, and from_pretrained would take none of its weights from "
            f"{target.name}. Export a folder, or give the file of all its weights another name."
        )
    return _write_file(reader, part, model, target, progress)


def _pretrained_in(
    reader: CheckpointReader, part: str, model: Model, target: Path
) -> tuple[str, dict[str, Any]]:
    """Find the one Transformers or PEFT model in a part: its keys' prefix, and its description."""
    described = reader.record(0).pretrained
    inside = [path for path in described if is_under(path, part)]
    if len(inside) == 1:
        return f"{inside[0]}.".removeprefix(f"{part}."), described[inside[0]]
    if inside and (target.is_dir() or not target.suffix):
        raise InputError(f"{part} holds several models. Choose from {listing(inside)} with --part.")
    # A bare state_dict has no configuration, nor has a checkpoint of version 1.
    folder = target.parent if target.name == pretrained.ADAPTER_WEIGHTS else target
    if (file := folder / pretrained.ADAPTER_CONFIG).is_file():
        names = {name.partition(".lora_A.")[2].partition(".")[0] for name, _ in model} - {""}
        if len(names) == 1:
            return "", {"adapters": {names.pop(): file.read_text(encoding="utf-8")}}
    if (file := target / pretrained.CONFIG).is_file():
        return "", pretrained.described_by(file, [name for name, _ in model])
    return "", {}


def _write_folder(
    reader: CheckpointReader,
    part: str,
    model: Model,
    prefix: str,
    description: dict[str, Any],
    target: Path,
) -> Exported:
    """Write the entries that begin with `prefix` as a folder for from_pretrained."""
    keys = {name.removeprefix(prefix): key for name, key in model if name.startswith(prefix)}
    if "adapters" not in description and (target / pretrained.ADAPTER_CONFIG).exists():
        raise InputError(
            f"{target} holds an adapter, which would be loaded too. Name a new folder."
        )
    count = 0

    def read(names: Collection[str]) -> dict[str, torch.Tensor]:
        nonlocal count
        wanted = {name: key for name in names if (key := keys[name]) is not None}
        if len(wanted) < len(set(names)):
            odd = listing([name for name in names if name not in wanted], 4)
            raise InputError(f"{odd} is no plain tensor. Restore the model, and save it there.")
        items = {key: _shard_entry(reader.manifest, name, key) for name, key in wanted.items()}
        read = {
            k: torch.empty(item.sizes, dtype=dtype_named(item.dtype)) for k, item in items.items()
        }
        TensorLoader(reader, list(read.items())).load()
        count += len(read)
        return {name: read[key] for name, key in wanted.items()}

    # Nothing reaches the target until all of it has been read and written.
    beside = target if target.is_dir() else target.parent
    with tempfile.TemporaryDirectory(prefix=".checkpace-", dir=beside) as draft:
        pretrained.PretrainedWriter(description, keys, read).write(Path(draft), target)
        sync_tree(Path(draft))
        files = [path for path in Path(draft).rglob("*") if path.is_file()]
        size = sum(path.stat().st_size for path in files)
        for path in files:
            final = target / path.relative_to(draft)
            final.parent.mkdir(parents=True, exist_ok=True)
            path.replace(final)
            sync_folder(final.parent)
    return Exported(
        file=str(target),
        step=reader.manifest.step,
        part=part,
        tensors=count,
        bytes=size,
        left_out=tuple(name for name, _ in model if not name.startswith(prefix)),
    )


def _write_file(
    reader: CheckpointReader,
    part: str,
    model: Model,
    target: Path,
    progress: Callable[[int, int], None],
) -> Exported:
    """Write a model as one safetensors file, a batch of tensors at a time."""
    manifest = reader.manifest
    names = Counter([shards.METADATA, *(name for name, _ in model)])
    if taken := [name for name, times in names.items() if times > 1]:
        raise InputError(
            f"In safetensors, the name {quote(taken[0])} of {part} would stand for two things. "
            "Restore the model, and rename that."
        )
    keys = {name: key for name, key in model if key is not None}
    items = [_shard_entry(manifest, name, key) for name, key in keys.items()]
    if odd := [f"{item.key} ({item.dtype})" for item in items if not item.is_native]:
        raise InputError(
            f"safetensors has no dtype for {listing(odd)}. Restore the model, and convert it."
        )
    shard = shards.lay_out(items)
    with replacing(target) as file:
        file.write(shard.header)
        for batch in shards.batches((item for item, _ in shard.places), _BATCH_BYTES):
            file.write(_read_batch(reader, [(keys[item.key], item) for item in batch]))
            progress(file.tell(), shard.bytes)
    return Exported(
        file=str(target),
        step=manifest.step,
        part=part,
        tensors=len(items),
        bytes=shard.bytes,
        left_out=tuple(name for name, key in model if key is None),
    )


def _read_records(reader: CheckpointReader) -> tuple[dict[str, Model], Inventory]:
    """Find the models, each with the entries of every rank, as a pipeline's stages need."""
    manifest = reader.manifest
    models: dict[str, Model] = {}

    def read(rank: int) -> Inventory:
        record = reader.record(rank)
        for path, entries in _models_in(record, rank).items():
            known = {name for name, _ in models.setdefault(path, [])}
            models[path] += [(name, key) for name, key in entries if name not in known]
        return Inventory.of(rank, record, manifest.tensors)

    inventory = read(0)
    if manifest.differed or any(position.per_rank for position in inventory.tensors):
        for rank in range(1, manifest.world_size):
            inventory.merge(read(rank))
    return models | _pretrained_parts(reader, models), inventory


def _pretrained_parts(reader: CheckpointReader, models: dict[str, Model]) -> dict[str, Model]:
    """Find the Transformers and PEFT models that are inside other modules."""
    parts = {}
    for path in reader.record(0).pretrained.keys() - models.keys():
        for outer in (name for name in models if is_under(path, name)):
            prefix = f"{path}.".removeprefix(f"{outer}.")
            entries = [(name, key) for name, key in models[outer] if name.startswith(prefix)]
            parts[path] = [(name.removeprefix(prefix), key) for name, key in entries]
    return parts


def _refuse_weights_that_differed(
    reader: CheckpointReader, inventory: Inventory, part: str
) -> None:
    """Raise if the ranks held different values for one of the model's weights."""
    # With no running model to ask, a parameter is known by the optimizer that trained it.
    trained = {label for saved in inventory.optimizers.values() for label in saved.parameters}
    untrained: weights.Role | None = None
    if any(is_under(str(label), part) for label in trained):
        # The rest are buffers or frozen layers, which only their names tell apart.
        untrained = "buffer"
    suspects = []
    for tensor in inventory.tensors.values():
        if len(tensor.keys) > 1 and is_under(tensor.name, part):
            # That it was kept for each rank is no excuse here: the file has room for one version.
            shared = replace(tensor, position=tensor.position._replace(per_rank=False))
            role: weights.Role | None = "parameter" if tensor.name in trained else untrained
            if weights.is_weight(shared, role, beside_a_model=False):
                suspects.append(tensor)
    if any(really_differ(reader, tensor.keys) for tensor in suspects):
        ranks = counted(reader.manifest.world_size, "rank")
        raise InputError(
            f"The {ranks} that saved step {reader.manifest.step} held different values for "
            f"{listing([tensor.name for tensor in suspects], 4)}, and nothing says how those fit "
            f"together. Restore it on {ranks}, join the model there, and save that."
        )


def _shard_entry(manifest: Manifest, name: str, key: str) -> ShardEntry:
    if (stored := manifest.tensors.get(key)) is None:
        raise Damaged(f"{MANIFEST} lacks the tensor {quote(key)}")
    item = ShardEntry(name, stored.dtype, stored.item_bytes, stored.shape)
    if item.is_native and dtype_named(item.dtype).itemsize != item.item_bytes:
        raise Damaged(f"{MANIFEST} gives {quote(key)} a size that no {item.dtype} has")
    return item


def _read_batch(reader: CheckpointReader, batch: list[tuple[str, ShardEntry]]) -> memoryview:
    """Read the tensors of these keys, and return their bytes end to end."""
    buffer = Buffer(sum(item.bytes for _, item in batch))
    targets, end = [], 0
    for key, item in batch:
        if item.bytes:
            memory = buffer.view[end : end + item.bytes]
            end += item.bytes
            tensor = torch.frombuffer(memory, dtype=bits_dtype(item.item_bytes))
            targets.append((key, tensor.view(item.sizes)))
    TensorLoader(reader, targets).load()
    return buffer.view[:end]


def _choose_part(models: dict[str, Model], part: str | None, step: int) -> str:
    outermost = [name for name in models if not any(name.startswith(f"{n}.") for n in models)]
    if part is None and len(outermost) == 1:
        return outermost[0]
    if (wanted := part or "model") in models:
        return wanted
    if not models:
        raise InputError(f"Step {step} holds no module and no mapping of tensors to export.")
    raise InputError(
        f"Step {step} holds no model named {quote(wanted)}. Choose from {listing(models)} with "
        "--part."
    )


class _TaggedNode(Struct, rename={"tag": "$"}):
    """The fields of a record's node that an export looks at."""

    tag: str
    key: str = ""
    value: Any = None
    keys: list[Any] | None = None
    items: list[Any] = []


def _models_in(record: RankRecord, rank: int) -> dict[str, Model]:
    """Find each module, and each mapping of names to tensors, by its path in a rank's state."""

    def stored(node: _TaggedNode) -> str | None:
        return record.stored_key(node.key) if node.tag == "tensor" else None

    try:
        return {
            path: [(name, stored(entry)) for name, entry in entries]
            for part, node in record.state.items()
            for path, entries in _walk_models(_parse_node(node), part)
        }
    except (msgspec.ValidationError, ValueError, RecursionError) as error:
        raise Damaged(f"{record_file(rank)} is not valid: {error}") from None


def _walk_models(
    node: _TaggedNode, path: str
) -> Iterator[tuple[str, list[tuple[str, _TaggedNode]]]]:
    """Yield the path and the entries of every model at or below a node."""
    if node.tag == "module":
        yield path, _children(_parse_node(node.value))
    elif node.tag in ("object", "per_rank"):
        yield from _walk_models(_parse_node(node.value), path)
    elif node.keys:
        children = _children(node)
        if all(child.tag == "tensor" for _, child in children):
            yield path, children
        for name, child in children:
            yield from _walk_models(child, f"{path}.{name}")


def _parse_node(node: Any) -> _TaggedNode:
    if isinstance(node, list):
        return _TaggedNode("list", keys=list(range(len(node))), items=node)
    return msgspec.convert(node, _TaggedNode) if isinstance(node, dict) else _TaggedNode("scalar")


def _children(node: _TaggedNode) -> list[tuple[str, _TaggedNode]]:
    if node.keys is None or len(node.keys) != len(node.items):
        raise ValueError("a mapping lacks a key for each item")
    return list(zip(map(str, node.keys), map(_parse_node, node.items), strict=True))
