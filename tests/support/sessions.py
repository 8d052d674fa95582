"""Drive the callbacks' shared session with files that stand for a framework's."""

from checkpace._core.findings import FindingLog
from checkpace.integrations._held.holder import Writing
from checkpace.integrations._options import Options
from checkpace.integrations._resuming import Start
from checkpace.integrations._session import Session


def options(folder, mirror=None, keep=2):
    return Options(folder, keep, mirror, True, {"every": "1h"}).checked()


def launch(chosen, resumed=0):
    folder = chosen.location / f"checkpoint-{resumed}" if resumed else None
    writing = Writing(is_sharded=False, needs_files_now=lambda: None)
    session = Session(chosen, "test", Start(resumed, folder, False, {}), {}, writing)
    session.start_training()
    return session


def write_files(step, folder):
    (folder / "inner").mkdir()
    (folder / "inner/weights").write_text(f"step {step}" * 1000)
    (folder / "empty").touch()


def save(chosen, *steps, resumed=0):
    session = launch(chosen, resumed)
    for step in steps:
        with session.saving(step) as saving:
            session.write(saving, lambda folder, step=step: write_files(step, folder))
    session.finish()


def latest(chosen):
    path = chosen.latest(log := FindingLog())
    return path and (path / "inner/weights").read_text()[:6], [found.code for found in log.all]
