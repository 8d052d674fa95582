"""Which run a launch belongs to, and what each of its checkpoints records about that run."""

import json
import os
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, Literal, get_args

from checkpace._checkpoints import divergence
from checkpace._checkpoints.divergence import Level
from checkpace._checkpoints.layout import Entry, Provenance
from checkpace._core.errors import DivergedError, InputError, quote

SettingsFrom = Literal["script", "checkpoint"]
Settings = dict[str, str]
"""What a script asks for, by name. Each value is as `setting` writes it."""
_MOST_NAMED = 6


class OtherRun(InputError):
    """The script asks for something else than the run in its location did."""


def read_settings_from(given: Any) -> SettingsFrom | None:
    if given is not None and given not in get_args(SettingsFrom):
        raise InputError(f"settings_from is {quote(given)}. Give 'script' or 'checkpoint'.")
    return given  # type: ignore[no-any-return]


def setting(value: Any) -> str | None:
    """Write a value so that equal settings give equal text, or return None if it is no setting."""
    try:
        return json.dumps(_plain(value), sort_keys=True)
    except TypeError:
        return None


def _plain(value: Any) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, float):
        # A rate that is computed may differ in its last bits on another machine.
        return int(value) if value.is_integer() else float(f"{value:.10g}")
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    return value


def changed_settings(asked: Settings, recorded: Provenance) -> list[str]:
    """List the settings that both have, and in which they differ."""
    return [
        name
        for name, value in asked.items()
        if name in recorded.asked
        # A state that is resumed in the process that trained it has the drifted values.
        and value not in (recorded.asked[name], recorded.drifted.get(name))
    ]


def newest_provenance(entries: Sequence[Entry]) -> Provenance | None:
    """Give that of the checkpoint which a resume would take, among entries sorted newest first."""
    return next((entry.provenance for entry in entries if entry.is_good), None)


class Lineage:
    """It begins as a new run. Only the rank that commits needs to keep it up to date."""

    def __init__(self, url: str, settings_from: SettingsFrom | None) -> None:
        self.settings_from = settings_from
        self._url = url
        self.asked: Settings = {}
        self._masks: dict[str, int] | None = None
        self.recorded = Provenance()
        self.is_fresh = True
        """Whether the launch has resumed no checkpoint."""
        self.start_anew()

    def start_anew(self) -> None:
        """Become a run that has no checkpoint yet, and so may prune none."""
        self.run = os.urandom(8).hex()
        self.last_good_step: int | None = None
        self._began_s = monotonic()

    def compare(self, asked: Settings, recorded: Provenance | None = None) -> list[str]:
        """Refuse a script that differs from the record, or list the settings that it overrules.

        The record is that of the resumed checkpoint, unless another is given.
        """
        recorded = recorded or self.recorded
        changed = changed_settings(asked, recorded)
        if changed and self.settings_from is None:
            raise OtherRun(self._refusal(changed, asked, recorded))
        return changed if self.settings_from == "script" else []

    def ask(self, asked: Settings) -> list[str]:
        """Compare more of the script's settings, and record those that stand."""
        overruled = self.compare(asked)
        self.asked = asked | self.asked | {name: asked[name] for name in overruled}
        return overruled

    def resume(self, step: int, recorded: Provenance) -> None:
        """Go on with the run of a checkpoint."""
        self.run, self.recorded, self.asked = recorded.run, recorded, dict(recorded.asked)
        self._began_s, self.is_fresh = monotonic() - recorded.trained_s, False
        self._masks = None if recorded.is_version_1 else recorded.masks
        self.last_good_step = None if recorded.diverged else step

    def record(self, settings: Settings) -> None:
        """Record settings that stand whatever the run had, such as those of a skipped part."""
        self.asked = self.asked | settings

    @property
    def knows_masks(self) -> bool:
        return self._masks is not None

    def begin_with(self, found: Mapping[str, int], step: int | None) -> None:
        """Take what is not finite before training for masks. `step` is the resumed one, if any."""
        if step is not None and (
            turned := divergence.turned(found, dict.fromkeys(found, Level.INFINITY))
        ):
            raise DivergedError(
                f"The checkpoint of step {step} had already diverged: {turned}. Go on from an "
                f"earlier one with: checkpace checkpoints {self._url} --rollback STEP"
            )
        self._masks = dict(found)

    @property
    def trained_s(self) -> float:
        return monotonic() - self._began_s

    def next(
        self, found: Mapping[str, int], settings: Settings, trained_s: float | None = None
    ) -> Provenance:
        """Make the record of a save, from its non-finite tensors and its present settings.

        A save that is committed in the background gives the `trained_s` at which it began.
        """
        masks = self._masks
        if masks is None:
            # Nothing was seen before this save, so only what no mask holds counts as divergence.
            masks = dict.fromkeys(found, Level.MINUS_INFINITY)
        diverged = divergence.turned(found, masks)
        if not diverged:
            # Memory that was not initialised at launch may since have become a finite weight.
            masks = {k: v for k, v in masks.items() if v == Level.MINUS_INFINITY} | dict(found)
        self._masks = {name: int(level) for name, level in masks.items()}
        return Provenance(
            run=self.run,
            trained_s=trained_s or self.trained_s,
            asked=self.asked,
            drifted={k: v for k, v in settings.items() if self.asked.get(k, v) != v},
            masks=self._masks,
            diverged=diverged,
        )

    def committed(self, step: int, provenance: Provenance) -> None:
        """Note a durable save, and raise `DivergedError` if it shows that the run has diverged."""
        if not provenance.diverged:
            self.last_good_step = step
            return
        if self.last_good_step is None:
            remedy = "The run has no good checkpoint yet, so start it again in a new folder."
        else:
            remedy = (
                f"The last good checkpoint is step {self.last_good_step}, and the next launch "
                "goes on from there. To change a setting such as the learning rate, pass "
                "settings_from='script' with it. To go further back: checkpace checkpoints "
                f"{self._url} --rollback STEP"
            )
        raise DivergedError(
            f"Training has diverged by step {step}: {provenance.diverged}. {remedy}"
        )

    def _refusal(self, changed: list[str], asked: Settings, recorded: Provenance) -> str:
        # A private setting, such as a schedule's phases, only repeats what a public one says.
        changed = [name for name in changed if "._" not in name] or changed
        named = [
            f"{name} is {asked[name]:.80} and was {recorded.asked[name]:.80}"
            for name in changed[:_MOST_NAMED]
        ]
        if len(changed) > _MOST_NAMED:
            named.append(f"{len(changed) - _MOST_NAMED:,} more differ")
        return (
            f"{self._url} holds a run that was launched with other settings: {'; '.join(named)}. "
            "Nothing there was changed. For a new experiment, give a new folder. To go on with "
            "that run, pass settings_from='script' to take the script's values, or "
            "settings_from='checkpoint' to keep the run's."
        )
