import os
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

from launcher.errors import UsageError
from launcher.storage.files.atomic import write_bytes
from launcher.storage.files.paths import absolute, as_path, is_remote, list_names


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("runs/a", "runs/a"),
        ("~/runs", "/home/someone/runs"),
        (Path("~/runs"), "/home/someone/runs"),
        ("/s3/bucket/x", "/s3/bucket/x"),
        ("/gs/bucket/x", "/gs/bucket/x"),
        ("file:///data/my%20runs", "/data/my runs"),
        ("file://localhost/data", "/data"),
        ("file://~/runs", "/home/someone/runs"),
        ("runs/http://x", "runs/http:/x"),
    ],
)
def test_a_local_location_is_a_plain_path(given, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    path = as_path(given)
    assert type(path) is type(Path()) and str(path) == meant and not is_remote(path) and not is_remote(given)


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        ("", "empty"),
        ("s3://", "names no bucket"),
        ("ftp://host/x", "ftp:// is not supported"),
        ("file://runs/x", "file:///absolute/path"),
        (Path("s3://bucket/x"), "as a string: 's3://bucket/x'"),
    ],
)
def test_a_mistaken_location_is_refused_and_not_taken_for_a_folder(given, advice):
    with pytest.raises(UsageError, match=advice):
        as_path(given)


@pytest.mark.parametrize(("url", "package"), [("s3://bucket/x", "s3fs"), ("gs://bucket/x", "gcsfs")])
def test_a_missing_extra_gives_the_install_command(url, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UsageError, match=f"pip install {package}"):
        as_path(url)


def test_a_url_stays_a_url(s3_url):
    from etils import epath

    for given in (s3_url, f"{s3_url}/", epath.Path(s3_url)):
        path = pickle.loads(pickle.dumps(absolute(given) / "a" / "b")).parent
        assert isinstance(path, epath.Path) and is_remote(path) and str(path) == f"{s3_url}/a"


def test_an_absolute_path_is_the_same_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "deep" / "real").mkdir(parents=True)
    os.symlink("deep/real", "link")
    assert absolute("link/x") == tmp_path / "link" / "x"
    assert absolute("link/../x") == tmp_path / "deep" / "x"


@pytest.mark.parametrize("place", ["tmp_path", "s3_url"])
def test_only_a_folder_has_names(place, request):
    root = as_path(request.getfixturevalue(place))
    for name in ("b/c", ".hidden", "a~"):
        write_bytes(root / name, b"")
    assert list_names(root) == [".hidden", "a~", "b"]
    assert list_names(root / "absent") == list_names(root / "a~") == []
    assert (root / "b").is_dir() and (root / "a~").is_file() and (root / "a~").read_text() == ""


def test_what_another_client_writes_and_deletes_is_seen_at_once(s3_url):
    import s3fs

    other, root = s3fs.S3FileSystem(skip_instance_cache=True), as_path(s3_url)
    other.pipe_file(f"{s3_url}/old", b"1")
    assert list_names(root) == ["old"] and not (root / "new").exists()
    other.pipe_file(f"{s3_url}/new", b"2")
    other.rm_file(f"{s3_url}/old")
    assert list_names(root) == ["new"] and (root / "new").exists() and not (root / "old").exists()


def test_a_store_that_refuses_is_an_error_and_not_an_empty_folder(s3_url):
    from moto.core import enable_iam_authentication

    root = as_path(s3_url)
    write_bytes(root / "file", b"")
    with enable_iam_authentication():  # The dummy keys belong to nobody.
        for ask in (lambda: list_names(root), (root / "file").exists, (root / "file").read_bytes):
            with pytest.raises(OSError, match=s3_url) as caught:
                ask()
            assert not isinstance(caught.value, FileNotFoundError)


def test_other_libraries_can_write_to_an_open_remote_file(s3_url):
    path = as_path(s3_url) / "x.npy"
    with path.open("wb") as file:
        np.save(file, np.arange(3))
    with path.open("rb") as file:
        assert np.load(file).tolist() == [0, 1, 2]
