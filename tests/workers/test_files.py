"""A file that one worker hands the others through the coordinator's server."""

import os

import pytest

from heteps.protocol.memory import TRANSFER_BYTES
from heteps.workers import files
from tests.support.threaded_jobs import job

CONTENT = os.urandom(TRANSFER_BYTES + 5)


@pytest.fixture
def hand_over(tmp_path):
    """Uploads each of some contents in turn, then downloads to `target`, and returns what is there."""

    def run(target, *uploads, late=False):
        def script(client):
            connection, source = client._connection, tmp_path / "chief's"
            for content, replace in uploads:
                source.write_bytes(content)
                os.utime(source, (1000, 1000))
                connection.run(files.upload(connection.session, "best", source, {"epoch": 7}, replace=replace))
            path_of = lambda fields: tmp_path / target.format(**fields)  # noqa: E731
            connection.run(files.download(connection.session, "best", path_of, late=late))

        with job() as running:
            running.run(script)
        return {path.name: path.read_bytes() for path in (tmp_path / target).parent.glob("*") if path.name != "chief's"}

    return run


def test_the_last_file_arrives_whole_under_the_workers_own_name_for_it(hand_over):
    assert hand_over("new/{epoch}", (b"older", True), (CONTENT, True), (b"of an earlier chief", False)) == {
        "7": CONTENT
    }


def test_nothing_is_written_if_nothing_was_saved(hand_over):
    assert hand_over("best") == {}


@pytest.mark.parametrize(("modified", "late", "kept"), [(2000, True, True), (500, True, False), (2000, False, False)])
def test_only_a_late_worker_leaves_a_newer_file_alone(modified, late, kept, hand_over, tmp_path):
    (tmp_path / "best").write_bytes(b"its own")
    os.utime(tmp_path / "best", (modified, modified))
    assert hand_over("best", (CONTENT, True), late=late) == {"best": b"its own" if kept else CONTENT}
