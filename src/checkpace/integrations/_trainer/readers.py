"""Find the code that may look for a checkpoint's files as soon as the Trainer has saved them.

There is no telling what a script's own code does with the folder, so it gets the files at once.
"""

from typing import Any

from transformers import TrainerCallback

_SAVING_METHODS = (
    "_save_checkpoint",
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
)
_KNOWN_LIBRARIES = ("transformers.", "peft.", "trl.trainer.", "checkpace.")
"""Their methods for saving only write."""
_UPLOAD_SWITCHES = {
    "ClearMLCallback": "_log_model",
    "MLflowCallback": "_log_artifacts",
    "SwanLabCallback": "_log_model",
}
"""Transformers' own callbacks, and the attribute that has each upload the checkpoints."""


def needs_files_now(trainer: Any) -> str | None:
    """Name such code, or return None if there is none."""
    if trainer.args.push_to_hub:
        return "push_to_hub"
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    for owner, methods in ((trainer, _SAVING_METHODS), (model, ("save_pretrained",))):
        for method in methods:
            if name := _unknown_override(owner, method):
                return name
    for callback in trainer.callback_handler.callbacks:
        if _may_read_on_save(callback):
            return f"{type(callback).__name__}.on_save"
    return None


def _unknown_override(owner: object, method: str) -> str | None:
    for place in (owner, *type(owner).__mro__):
        function = vars(place).get(method)
        if function and not getattr(function, "__module__", "").startswith(_KNOWN_LIBRARIES):
            kind = place if isinstance(place, type) else type(place)
            return f"{kind.__name__}.{method}"
    return None


def _may_read_on_save(callback: Any) -> bool:
    on_save = getattr(callback.on_save, "__func__", callback.on_save)
    if on_save is TrainerCallback.on_save:
        return False
    if not getattr(on_save, "__module__", "").startswith("transformers."):
        return True
    kind = on_save.__qualname__.partition(".")[0]
    if kind == "WandbCallback":
        return bool(getattr(callback, "_log_model", "checkpoint") == "checkpoint")
    if kind in _UPLOAD_SWITCHES:
        return bool(getattr(callback, _UPLOAD_SWITCHES[kind], True))
    return bool(kind != "TrackioCallback")
