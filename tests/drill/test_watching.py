"""Which changes to a real file count as an overwrite in place."""

import os

import pytest

from checkpace._drill.watching.folder import Folder


@pytest.mark.parametrize(
    ("mode", "growth", "overwritten"),
    [("w", 0, True), ("w", -10, True), ("w", 10, True), ("a", 10, False)],
)
def test_a_file_that_grows_is_told_from_a_log(tmp_path, mode, growth, overwritten):
    folder = Folder(tmp_path)
    for step in range(1, 21):
        if step % 4 == 0:
            with (tmp_path / "last").open(mode) as file:
                file.write(chr(64 + step) * (1000 + growth * step))
            # Writes this close together can share a time stamp.
            os.utime(tmp_path / "last", (step, step))
        folder.take(folder.look(), step, step)
    assert folder.only_copy(20) == ("last" if overwritten else None)
