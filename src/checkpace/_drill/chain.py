"""Everything between a notice and the workers: its grace periods, and where a signal stops."""

import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from checkpace._core import ledger
from checkpace._core.documents.drill import DrillInputs
from checkpace._core.findings import Finding
from checkpace._drill import scripts
from checkpace._drill.jobs import slurm
from checkpace._drill.manifests import Pod
from checkpace._drill.reference import Reference

CLOUDS = {"aws": 120, "gcp": 30, "azure": 30}
USUAL_S = 30
"""The default of torchrun, Slurm and Kubernetes alike."""
_TORCHRUN = re.compile(r"(?<![\w.-])(?:torchrun|torch\.distributed\.(?:run|launch))\s")
_SHELLS = ("sh", "bash", "dash", "zsh", "ash")
_FASTER = "save faster, as a cloud's notice cannot be made longer"


class Link(NamedTuple):
    source: str
    grace_s: float
    remedy: Callable[[int], str]
    """For a grace period of so many seconds."""


class Chain:
    def __init__(self, inputs: DrillInputs, reference: Reference, pod: Pod | None) -> None:
        self._inputs, self._reference, self._pod = inputs, reference, pod
        self._script = scripts.text(inputs.command)
        # What really ran comes first, as it has the shell's variables filled in.
        ran = [" ".join(each) for each in reference.commands]
        self._all = "\n".join([*ran, self._script, pod.text if pod else ""]) + "\n"
        self.links = sorted(self._links(), key=lambda each: each.grace_s)

    @property
    def grace_s(self) -> float:
        return self.links[0].grace_s if self.links else USUAL_S

    def _links(self) -> Iterator[Link]:
        inputs = self._inputs
        if inputs.grace_s is not None:
            yield Link(
                "--grace", inputs.grace_s, lambda s: f"get a grace period of {s}s: --grace {s}s"
            )
        if _TORCHRUN.search(self._all):
            given = self._torchrun("shutdown.timeout", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or ""
            grace_s = _seconds(given, USUAL_S)
            yield Link("torchrun", grace_s, lambda s: f"give torchrun --shutdown-timeout {s}")
        if pod := self._pod:
            yield Link(
                "Kubernetes",
                max(pod.grace_s - pod.pre_stop_s, 0),
                lambda s: f"set terminationGracePeriodSeconds: {s + pod.pre_stop_s}",
            )
        if inputs.cloud:
            yield Link(inputs.cloud, CLOUDS[inputs.cloud], lambda _: _FASTER)
        if self._reference.slurm:
            yield from self._slurm_links()

    def _torchrun(self, flag: str, *variables: str) -> str | None:
        if given := re.search(rf"--{flag}[= ]['\"]?([\w,]+)", self._all):
            return given[1]
        for name in (*variables, f"PET_{flag.replace('.', '_').upper()}"):
            if given := re.search(rf"\b{name}=['\"]?([\w,]+)", self._all):
                return given[1]
            if name in os.environ:
                return os.environ[name]
        return None

    def _slurm_links(self) -> Iterator[Link]:
        job, config = self._reference.slurm, slurm.settings("config")
        kill_wait_s = _seconds(config.get("KillWait"), USUAL_S)
        partition = slurm.settings("partition", job.get("Partition", ""))
        preemptible = partition.get("PreemptMode", "OFF").upper() not in ("OFF", "SUSPEND", "GANG")
        if preemptible:
            by_qos = "qos" in config.get("PreemptType", "")
            query = ("sacctmgr", "-nP", "show", "qos", job.get("QOS", ""), "format=GraceTime")
            grace = slurm.ask(*query) if by_qos else partition.get("GraceTime")
            yield Link(
                "Slurm's preemption",
                _seconds(grace, 0) + kill_wait_s,
                lambda s: f"ask for GraceTime={s} on the {'QOS' if by_qos else 'partition'}",
            )
        asked = scripts.slurm_signal(self._script)
        if not any(each.deadline_s for each in self._reference.runs[0].all(ledger.Launch)):
            name = f"{'B:' * asked.shell_only}{asked.name}" if asked else self._inputs.notice
            yield Link(
                "Slurm's time limit",
                (asked.lead_s if asked else 0) + kill_wait_s,
                lambda s: f"submit with --signal={name or 'TERM'}@{s}",
            )
        elif not preemptible:
            # The Pacer saves ahead of the time limit, which leaves a cancellation.
            yield Link("Slurm's KillWait", kill_wait_s, lambda s: f"ask for KillWait={s}")

    def blocked(self) -> Iterator[Finding]:
        for why in self._blocks():
            yield Finding(code="notice_would_not_arrive", message=why)

    def _blocks(self) -> Iterator[str]:
        asked = scripts.slurm_signal(self._script) if self._reference.slurm else None
        name = self._inputs.notice or (_name(asked.name) if asked else "TERM")
        traps = scripts.has("trap", self._all)
        handled = self._torchrun("signals.to.handle") or "SIGTERM,SIGINT,SIGHUP,SIGQUIT"
        if _TORCHRUN.search(self._all) and f"SIG{name}" not in handled.split(",") and not traps:
            yield (
                f"SIG{name} kills torchrun and never reaches its workers. Give torchrun "
                f"--signals-to-handle {handled},SIG{name}"
            )
        if asked and slurm.launcher(self._inputs.command) == "sbatch":
            if asked.shell_only and not (traps or scripts.has("exec", self._script)):
                yield (
                    "--signal=B: reaches only the batch shell, which has no trap, so it never "
                    "reaches the workers. Leave out B: and start them with srun."
                )
            if not asked.shell_only and not scripts.has("srun", self._script):
                yield (
                    "--signal reaches only job steps, and the batch script has no srun, so it "
                    "never reaches the workers. Start them with srun."
                )
        if self._pod and self._pod.shell_in_the_way:
            yield (
                "Kubernetes signals only a container's first process. That is a shell with no "
                "trap, so the signal never reaches the workers. Put exec before the last command."
            )
        commands = self._reference.commands
        in_a_shell = len(commands) > 1 and commands[0] and Path(commands[0][0]).name in _SHELLS
        if in_a_shell and not traps and not self._inputs.interrupt_command:
            yield (
                "The command is a shell with no trap, so a signal to it alone never reaches the "
                "workers. Put exec before the training command."
            )


def _name(given: str) -> str:
    with suppress(ValueError):
        return signal.Signals(int(given)).name.removeprefix("SIG")
    return given


def _seconds(text: str | None, default: int) -> int:
    """A number, or hours, minutes and seconds."""
    parts = (text or "").strip().split(":")
    if not all(re.fullmatch("[0-9]{1,12}", each) for each in parts):
        return default
    return sum(int(each) * 60**place for place, each in enumerate(reversed(parts)))
