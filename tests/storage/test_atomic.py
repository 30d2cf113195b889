import os
import tempfile

import pytest

from launcher.storage.files import atomic
from launcher.storage.files.paths import as_path, is_remote, list_names


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    return as_path(request.getfixturevalue("s3_url")) if request.param == "s3" else tmp_path


def test_the_new_content_appears_only_when_the_block_ends(root):
    target = root / "a" / "b" / "file"
    atomic.write_bytes(target, b"old")
    with atomic.atomic_write(target) as temporary:
        temporary.write_bytes(b"new")
        assert temporary.name.startswith(".") and temporary.name.endswith(".tmp") and not is_remote(temporary)
        assert target.read_bytes() == b"old"
    atomic.sync_directory(target.parent)
    assert target.read_bytes() == b"new"
    assert list_names(target.parent) == ["file"] and not temporary.exists()


def test_an_interrupted_write_keeps_the_old_content_and_leaves_nothing(root):
    atomic.write_bytes(root / "file", b"old")
    with pytest.raises(KeyboardInterrupt), atomic.atomic_write(root / "file") as temporary:
        temporary.write_bytes(b"half")
        raise KeyboardInterrupt
    assert (root / "file").read_bytes() == b"old"
    assert list_names(root) == ["file"] and not temporary.exists()


def test_two_writers_of_one_file_do_not_mix(root):
    with atomic.atomic_write(root / "file") as first, atomic.atomic_write(root / "file") as second:
        first.write_bytes(b"first")
        second.write_bytes(b"second")
    assert (root / "file").read_bytes() == b"first"


def test_files_and_folders_move_and_go_without_touching_their_namesakes(root):
    for name in ["run[1]/a", "run[1]/deep/b", "run1/a", "run[1]0/a", "other"]:
        atomic.write_bytes(root / name, name.encode())
    atomic.move(root / "run[1]", root / "previous" / "*")
    assert list_names(root) == ["other", "previous", "run1", "run[1]0"]
    assert (root / "previous" / "*" / "deep" / "b").read_bytes() == b"run[1]/deep/b"

    atomic.move(root / "run1" / "a", root / "other")
    atomic.move(root / "other", root / "other")
    assert (root / "other").read_bytes() == b"run1/a"
    with pytest.raises(OSError, match="not empty"):
        atomic.move(root / "previous", root / "run[1]0")
    with pytest.raises(FileNotFoundError, match="absent"):
        atomic.move(root / "absent", root / "new" / "target")

    for name in ["previous", "other", "absent", "run1", "run*"]:
        atomic.remove(root / name)
    assert list_names(root) == ["run[1]0"]


def test_a_local_copy_has_the_content(root):
    atomic.write_bytes(root / "file", b"content")
    with atomic.local_copy(root / "file") as local:
        assert local.read_bytes() == b"content" and not is_remote(local)
    assert local.exists() == (not is_remote(root))


def test_a_failed_download_names_the_url_and_leaves_no_scratch_file(s3_url, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(FileNotFoundError, match=f"{s3_url}/absent"), atomic.local_copy(f"{s3_url}/absent"):
        pass
    assert list_names(tmp_path) == []


def test_a_mistyped_bucket_is_an_error_and_is_not_created(s3_url):
    folder = as_path("s3://mistyped/runs")
    folder.mkdir(parents=True, exist_ok=True)
    with pytest.raises(OSError, match="bucket does not exist.*s3://mistyped/runs/file"):
        atomic.write_bytes(folder / "file", b"")
    assert not folder.parent.exists()


def test_permissions_follow_the_umask(tmp_path):
    before = os.umask(0o027)
    try:
        atomic.write_bytes(tmp_path / "file", b"")
    finally:
        os.umask(before)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o640


def test_a_link_is_written_through_and_removed_without_its_target(tmp_path):
    atomic.write_bytes(tmp_path / "real" / "file", b"old")
    (tmp_path / "file").symlink_to("real/file")
    (tmp_path / "folder").symlink_to("real")
    atomic.write_bytes(tmp_path / "file", b"new")
    atomic.remove(tmp_path / "file")
    atomic.remove(tmp_path / "folder")
    assert list_names(tmp_path) == ["real"]
    assert (tmp_path / "real" / "file").read_bytes() == b"new"


def test_the_longest_name_can_be_written(tmp_path):
    atomic.write_bytes(tmp_path / ("n" * 255), b"")
    assert list_names(tmp_path) == ["n" * 255]


def test_errors_name_the_target_and_not_the_temporary_file(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for target, kind in [("folder", IsADirectoryError), ("file/below", NotADirectoryError)]:
        with pytest.raises(kind) as caught:
            atomic.write_bytes(tmp_path / target, b"")
        assert caught.value.filename == str(tmp_path / target)
    assert list_names(tmp_path) == ["file", "folder"]
