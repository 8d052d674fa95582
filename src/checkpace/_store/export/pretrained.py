"""Write a Transformers model, or a PEFT adapter, as a folder that `from_pretrained` loads.

The libraries name and split some weights otherwise on disk than in memory. So the model is built
with no memory of its own, on the meta device, and its own library then lays the weights out. Only
classes of Transformers itself are built, and nothing is fetched from a hub.
"""

import json
import re
import tempfile
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpace._core.errors import InputError, needing
from checkpace._core.wording import listing

CONFIG, WEIGHTS = "config.json", "model.safetensors"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base"
_PEFT_PREFIX = "base_model.model."
_WRAPPED_LAYER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
"""These ways to initialise an adapter take its first values out of the base model's weights."""


@dataclass
class PretrainedWriter:
    """Writes one model of a checkpoint."""

    description: Mapping[str, Any]
    """What `state.pretrained` recorded."""
    names: Collection[str]
    """The keys of the model's state_dict."""
    read: Callable[[Collection[str]], dict[str, Tensor]]
    """Reads these entries. Tied ones are one tensor."""

    def write(self, draft: Path, target: Path) -> None:
        """Fill the folder `draft`, whose files will be moved to `target`."""
        with needing("transformers"), warnings.catch_warnings():
            import transformers

            # The libraries warn of what a model that is only being written does not need.
            warnings.simplefilter("ignore")
            found = getattr(transformers, self.description.get("class", "absent"), None)
            is_known = isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)
            if "adapters" in self.description:
                self._write_adapters(found if is_known else None, draft, target)
            else:
                self._write_model(found if is_known else None, draft, self.read(self.names))

    def _empty_model(self, kind: Any) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, CONFIG).write_text(self.description["config"])
            # Another attention could name a kernel on the hub.
            config = kind.config_class.from_pretrained(folder, attn_implementation="eager")
        with torch.device("meta"):
            return kind(config)

    def _write_model(self, kind: Any, folder: Path, weights: dict[str, Tensor]) -> None:
        folder.mkdir(exist_ok=True)
        if kind:
            model = self._empty_model(kind)
            _fill(model, weights, model.state_dict().keys())
            model.save_pretrained(folder, max_shard_size=2**62)
        else:
            # The script's own class is not here to be asked, and loads the names that it has.
            (folder / CONFIG).write_text(self.description["config"])
            _save_file(weights, folder / WEIGHTS)
        if "generation_config" in self.description:
            (folder / "generation_config.json").write_text(self.description["generation_config"])

    def _write_adapters(self, kind: Any, draft: Path, target: Path) -> None:
        configs = {name: json.loads(text) for name, text in self.description["adapters"].items()}
        # A model that was given its adapter by add_adapter has no PeftModel around it.
        is_wrapped = any(name.startswith("base_model.") for name in self.names)
        keys = {name if is_wrapped else _PEFT_PREFIX + name: name for name in self.names}
        is_resized = bool(kind) and self._is_resized(kind)
        if kind:
            adapters = self._adapters_by_peft(kind, configs, keys)
        else:
            adapters = {name: self._lora_by_name(name, configs[name], keys) for name in configs}
        base_name = self.description.get("name")
        if self._needs_its_base(configs, is_resized):
            if not kind:
                raise InputError(
                    "Training has changed the model under this adapter, and its class is not one "
                    "of Transformers'. Export all of it as a file, like weights.safetensors."
                )
            self._write_base(kind, draft / BASE_FOLDER, keys)
            base_name = str(target / BASE_FOLDER)
        for name, config in configs.items():
            if not re.fullmatch(r"\w[\w .-]*", name) or name == BASE_FOLDER:
                raise InputError(f"The adapter's name {name!r} cannot be that of its folder.")
            folder = draft if name == "default" or len(configs) == 1 else draft / name
            folder.mkdir(exist_ok=True)
            _save_file(adapters[name], folder / ADAPTER_WEIGHTS)
            config = _without_initialisation(config) | {"inference_mode": True}
            config["base_model_name_or_path"] = base_name or config["base_model_name_or_path"]
            if kind and not config.get("task_type"):
                config["auto_mapping"] = {
                    "base_model_class": kind.__name__,
                    "parent_library": kind.__module__,
                }
            (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))

    def _is_resized(self, kind: Any) -> bool:
        """Tell whether tokens were added, if the base model's own configuration is on this disk."""
        with suppress(OSError, ValueError):
            if name := self.description["name"]:
                original = kind.config_class.from_pretrained(name, local_files_only=True)
                mine = self._empty_model(kind).config
                sizes = (getattr(c.get_text_config(), "vocab_size", 0) for c in (original, mine))
                return len(set(sizes)) > 1
        return False

    def _needs_its_base(self, configs: Mapping[str, Any], is_resized: bool) -> bool:
        """Tell whether the adapter fits no base model but the one in this checkpoint."""
        # An adapter holds the biases that it trains.
        has_biases = any(config.get("bias", "none") != "none" for config in configs.values())
        trained = [
            name
            for name in self.description.get("trained", ())
            if configs.keys().isdisjoint(name.split("."))
            and not (has_biases and name.endswith("bias"))
        ]
        starts = [str(config.get("init_lora_weights")) for config in configs.values()]
        is_changed = bool(trained) or any(start.startswith(_CHANGES_THE_BASE) for start in starts)
        return is_changed or is_resized or self.description.get("name") == ""

    def _write_base(self, kind: Any, folder: Path, keys: Mapping[str, str]) -> None:
        wanted = self._empty_model(kind).state_dict().keys()
        prefix = _PEFT_PREFIX
        if any(key.startswith("prompt_encoder.") for key in keys):
            prefix = "base_model."
        bare = {_WRAPPED_LAYER.sub("", key).removeprefix(prefix): keys[key] for key in keys}
        chosen = {key: name for key, name in bare.items() if key in wanted}
        weights = self.read(chosen.values())
        self._write_model(kind, folder, {key: weights[name] for key, name in chosen.items()})

    def _adapters_by_peft(
        self, kind: Any, configs: Mapping[str, Any], keys: Mapping[str, str]
    ) -> dict[str, dict[str, Tensor]]:
        """Put the adapters on an empty base model, and ask PEFT what it would save of each."""
        with needing("peft"):
            import peft
        model: Any = None
        for name, saved in configs.items():
            if saved["peft_type"] == "XLORA":
                raise InputError("An X-LoRA adapter loads others. Restore it, and save it there.")
            options = _without_initialisation(saved) | {"base_model_name_or_path": None}
            config = peft.PeftConfig.from_peft_type(**options)
            if model is None:
                model = peft.get_peft_model(self._empty_model(kind), config, name)
            else:
                model.add_adapter(name, config)
        has_biases = any(config.get("bias", "none") != "none" for config in configs.values())
        own = [
            key
            for key in model.state_dict()
            if not configs.keys().isdisjoint(key.split("."))
            or (has_biases and key.endswith("bias"))
        ]
        weights = self.read([keys[key] for key in own if key in keys])
        _fill(model, {key: weights[keys[key]] for key in own if key in keys}, own)
        adapters = {}
        for name in configs:
            # With "auto", PEFT would ask the hub whether the vocabulary has changed.
            adapter = peft.get_peft_model_state_dict(model, None, name, save_embedding_layers=False)
            if empty := [key for key, tensor in adapter.items() if tensor.is_meta]:
                raise InputError(f"The checkpoint lacks the adapter's {listing(empty, 4)}.")
            adapters[name] = adapter
        return adapters

    def _lora_by_name(
        self, adapter: str, config: Mapping[str, Any], keys: Mapping[str, str]
    ) -> dict[str, Tensor]:
        """Pick a LoRA adapter's weights out of a model that cannot be built here."""
        if config["peft_type"] != "LORA" or config.get("bias", "none") != "none":
            raise InputError(
                "On a model that is not one of Transformers', only a LoRA adapter with "
                "bias='none' can be exported. Restore the model, and call its save_pretrained."
            )
        name = re.escape(adapter)
        own = re.compile(
            rf"(?<=\.lora_magnitude_vector)\.{name}\.weight|\.modules_to_save\.{name}(?=\.)"
            rf"|(?<=_[AB])\.{name}(?=\.|$)"
        )
        chosen = {own.sub("", key): keys[key] for key in keys if own.search(key)}
        weights = self.read(chosen.values())
        return {key: weights[name] for key, name in chosen.items()}


def described_by(file: Path, names: Collection[str]) -> dict[str, Any]:
    """Describe a model by a config.json that the user has provided."""
    if any(".lora_A." in name for name in names):
        raise InputError(
            f"The model has a PEFT adapter. Put its {ADAPTER_CONFIG} in {file.parent}."
        )
    text = file.read_text(encoding="utf-8")
    try:
        classes = json.loads(text).get("architectures") or ["absent"]
    except (ValueError, AttributeError) as error:
        raise InputError(f"{file} is not a model's configuration: {error}.") from None
    return {"class": classes[0], "config": text}


def _without_initialisation(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the ways to initialise an adapter that change the base model or need a tokenizer."""
    plain = dict(config)
    if str(config.get("init_lora_weights")).startswith((*_CHANGES_THE_BASE, "eva")):
        plain["init_lora_weights"] = True
    if "prompt_tuning_init" in config:
        plain["prompt_tuning_init"] = "RANDOM"
    return plain


def _fill(model: Any, weights: Mapping[str, Tensor], wanted: Collection[str]) -> None:
    """Give an empty model its weights. They must be those that it has room for, and no others."""
    if odd := sorted(set(wanted) ^ weights.keys()):
        raise InputError(
            f"The checkpoint and the installed {type(model).__name__} do not both have "
            f"{listing(odd, 4)}, so from_pretrained would not load what was trained. If the script "
            "changes the model's layers, export a file, like weights.safetensors. Otherwise, "
            "export with the releases that the run used."
        )
    try:
        model.load_state_dict(weights, strict=False, assign=True)
    except RuntimeError as error:
        raise InputError(
            f"The weights do not fit the model's own configuration ({error!s:.300}). Export a "
            "file, like weights.safetensors."
        ) from error


def _save_file(weights: Mapping[str, Tensor], file: Path) -> None:
    from safetensors.torch import save_file

    # safetensors refuses tensors that share memory, so a tied one is written under each name.
    seen: set[int] = set()
    apart = {}
    for key, tensor in weights.items():
        apart[key] = tensor.clone() if tensor.data_ptr() in seen else tensor.contiguous()
        seen.add(tensor.data_ptr())
    save_file(apart, file, metadata={"format": "pt"})
