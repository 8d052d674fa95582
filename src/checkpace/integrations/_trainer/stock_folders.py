"""Find the checkpoint to resume from among those that the Trainer saved without the callback.

They have no marker and no checksums. But each of the Trainer's files shows whether it was written
to its end, and `trainer_state.json` is written last.
"""

import json
import zipfile
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from checkpace._checkpoints.folders import Folders
from checkpace._checkpoints.layout import Damaged
from checkpace._core.errors import RestoreError
from checkpace._core.findings import Finding, FindingLog

_WEIGHTS = ("*.safetensors", "*/*.safetensors", "*model*.bin", "pytorch_model_fsdp*/.metadata")
_OPTIMIZER = ("*optimizer.pt*", "optimizer.bin", "optimizer_*/.metadata")
_DEEPSPEED = ("global_step*/*model_states.pt",)
_ARCHIVES = (
    "optimizer.pt",
    "optimizer.bin",
    "scheduler.pt",
    "scaler.pt",
    "rng_state*.pth",
    "pytorch_model*.bin",
    "adapter_model.bin",
    "global_step*/*_states.pt",
)
"""The files that `torch.save` writes. Each is a zip archive, whose directory comes last."""


def newest_whole(layout: Folders, log: FindingLog) -> Path | None:
    """Return the stock folder with the highest step that is whole, or None if there are none."""
    problems: list[str] = []
    for name in layout.unmarked():
        folder = Path(layout.location.url, name)
        try:
            _check(folder)
        except Damaged as error:
            problems.append(f"{folder}: {error}")
            continue
        if problems:
            message = (
                f"Fell back to {name}, as what is newer is not whole ({'; '.join(problems)}). "
                "The work since then is lost."
            )
            log.add(Finding(code="fell_back", message=message))
        return folder
    if problems:
        raise RestoreError(
            f"No checkpoint is whole ({'; '.join(problems)}). To use what one has, resume from it "
            "by its path. To start afresh, move them away."
        )
    return None


def _check(folder: Path) -> None:
    """Raise `Damaged` if a file that a resume needs is missing or cut short."""
    _read_json(folder / "trainer_state.json")
    if not _find(folder, _WEIGHTS + _DEEPSPEED):
        raise Damaged("it has no weights")
    if not _find(folder, _OPTIMIZER + _DEEPSPEED):
        raise Damaged("it has no optimizer")
    if (folder / "optimizer.pt").exists() and not (folder / "scheduler.pt").exists():
        # The Trainer would then load neither, and say nothing.
        raise Damaged("scheduler.pt is missing")
    for index in folder.glob("*.index.json"):
        for shard in set(_read_json(index).get("weight_map", {}).values()):
            if not (folder / shard).exists():
                raise Damaged(f"{shard} is missing")
    for file in folder.rglob("*.safetensors"):
        try:
            with safe_open(file, framework="pt"):  # type: ignore[no-untyped-call,unused-ignore]
                pass
        except SafetensorError:
            raise Damaged(f"{file.name} is cut short") from None
    for file in _find(folder, _ARCHIVES):
        if not zipfile.is_zipfile(file):
            raise Damaged(f"{file.name} is cut short")


def _find(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern)]


def _read_json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise Damaged(f"{file.name} is missing") from None
    except ValueError:
        raise Damaged(f"{file.name} is cut short") from None
