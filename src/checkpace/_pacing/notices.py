"""Every source of a notice on this rank. They only set a flag, for the loop to act on."""

import signal
import threading
import time
from collections.abc import Callable
from functools import partial

from checkpace._core.findings import Finding, FindingLog
from checkpace._core.parallel import leads_a_machine
from checkpace._pacing import signals, workers
from checkpace._pacing.clouds import CLOUDS, Metadata
from checkpace._pacing.settings import Settings

SOURCES = (*signal.Signals.__members__, *CLOUDS, "jax", "time_limit", "deadline", "stop_file")
"""Ranks tell each other a source by its place here. Of several, the last is the one named."""

_FILE_POLL_S = 0.2
_CLOUD_POLL_S = 1.0
_FAILURES_TO_REPORT = 3
_FIRST_ANSWER_S = 2


class Notices:
    def __init__(self, settings: Settings, findings: FindingLog, *, leads: bool) -> None:
        self.seen: dict[str, float] = {}
        """When each source first gave notice."""
        self._findings = findings
        self._closed = threading.Event()
        self._answered: list[threading.Event] = []
        wanted = settings.signals
        if wanted and not signals.can_handle():
            wanted = ()
            findings.add(
                Finding(
                    code="signals_not_handled",
                    message="Only the main thread can handle signals, so one would end the job "
                    "without a save. Make the Pacer there, or pass signals=().",
                )
            )
        self.handlers = signals.Handlers(wanted, self.notify)
        self._shielding = workers.shield_forked(wanted)
        # On threads, since a shared file system or a metadata service can hang.
        if settings.stop_file:
            self._watch("stop_file", settings.stop_file.exists, _FILE_POLL_S * (1 if leads else 10))
        # One rank of each machine asks, as these services limit the rate.
        if settings.cloud and leads_a_machine():
            ask = partial(CLOUDS[settings.cloud], Metadata(settings.cloud_endpoint))
            self._watch(settings.cloud, ask, _CLOUD_POLL_S)

    def notify(self, source: str) -> None:
        self.seen.setdefault(source, time.perf_counter())

    def wait_for_first_answers(self) -> None:
        """Give each source that is polled a moment to say whether its notice already stands."""
        for answered in self._answered:
            answered.wait(_FIRST_ANSWER_S)

    def report_unheeded(self) -> None:
        if self.seen:
            self._findings.add(
                Finding(
                    code="notice_too_late",
                    message=f"A notice from {', '.join(self.seen)} came as the loop ended, and was "
                    "not acted on. The job may be killed soon.",
                )
            )

    def close(self, *, exiting: bool) -> None:
        self._shielding.close()
        self._closed.set()
        self.handlers.remove(exiting=exiting)

    def _watch(self, source: str, has_come: Callable[[], bool], period_s: float) -> None:
        self._answered.append(answered := threading.Event())

        def poll() -> None:
            failures = 0
            while not self._closed.is_set():
                try:
                    if has_come():
                        self.notify(source)
                        return
                    failures = 0
                except Exception as error:
                    failures += 1
                    if failures == _FAILURES_TO_REPORT:
                        self._report(source, error)
                finally:
                    answered.set()
                self._closed.wait(period_s)

        threading.Thread(target=poll, name=f"checkpace-{source}", daemon=True).start()

    def _report(self, source: str, error: Exception) -> None:
        self._findings.once(
            Finding(
                code="notices_unavailable",
                message=f"Asking {source} for notices keeps failing ({error}), so one may be "
                "missed. It is still being asked. Check that the job can reach it.",
            )
        )
