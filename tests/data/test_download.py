import hashlib
import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from framework import UserError
from framework.cli import main
from framework.data.datasets import download

PICTURE = bytes(range(256)) * 40


def zipped():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("pictures/1.jpg", PICTURE)
    return buffer.getvalue()


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz", compresslevel=0) as archive:
        member = tarfile.TarInfo("pictures/1.jpg")
        member.size = len(PICTURE)
        archive.addfile(member, io.BytesIO(PICTURE))
    return buffer.getvalue()


@pytest.fixture(params=[("a.zip", zipped), ("a.tar.gz", tarred)], ids=["zip", "tar"])
def source(request, server):
    name, make = request.param
    server.files[f"/files/{name}"] = content = make()
    return download.Source(
        server.url, (download.Remote(f"files/{name}", hashlib.md5(content).hexdigest(), "pictures"),)
    )


def test_the_command_unpacks_into_the_datasets_folder_with_a_progress_bar_once(source, server, monkeypatch, capsys):
    monkeypatch.setitem(download.SOURCES, "coco", source)
    monkeypatch.setenv("VISIONRIG_DATASETS", "my data")
    assert main(["download", "coco"]) == main(["download", "coco"]) == 0
    assert Path("my data/coco/pictures/1.jpg").read_bytes() == PICTURE
    assert [name for name in os.listdir("my data/coco") if "lock" not in name] == ["pictures"]
    assert len(server.requests) == 1
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_that_breaks_off_is_refused_and_then_continued(source, server, tmp_path, honours_ranges):
    server.breaks_at, server.honours_ranges = 5000, honours_ranges
    with pytest.raises(UserError, match="ended after 5,000 of"):
        download.download(source, tmp_path)
    assert not (tmp_path / "pictures").exists()

    server.breaks_at = None
    download.download(source, tmp_path)
    assert server.requests[-1][1] == "bytes=5000-"
    assert (tmp_path / "pictures/1.jpg").read_bytes() == PICTURE


def test_a_break_that_the_server_does_not_show_is_caught_by_the_checksum(source, server, tmp_path):
    server.breaks_at, server.sends_length = 5000, False
    with pytest.raises(UserError, match="checksum"):
        download.download(source, tmp_path)
    assert not list(tmp_path.glob("[ap]*"))


def test_an_interrupted_unpacking_is_not_taken_for_a_whole_one(source, server, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", lambda *paths: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            download.download(source, tmp_path)
    assert not (tmp_path / "pictures").exists()
    download.download(source, tmp_path)
    assert (tmp_path / "pictures/1.jpg").read_bytes() == PICTURE
    assert len(server.requests) == 1


@pytest.mark.parametrize("name", ["coco", "mnist", "cifar10"])
def test_an_error_page_in_place_of_a_dataset_exits_2(name, server, capsys):
    server.files = {f"/{remote.path}": b"<html>Please log in</html>" for remote in download.SOURCES[name].files}
    assert main(["download", name, "--mirror", server.url]) == 2
    assert "does not have the md5 checksum" in capsys.readouterr().err


@pytest.mark.real_data
def test_the_real_mnist_test_files_pass_their_checksums(real_data, server, tmp_path):
    files = tuple(remote for remote in download.SOURCES["mnist"].files if remote.path.startswith("t10k"))
    server.files = {f"/{remote.path}": (real_data / "mnist" / remote.path).read_bytes() for remote in files}
    download.download(download.Source(server.url, files), tmp_path)
    assert {f"/{path.name}": path.read_bytes() for path in tmp_path.glob("t10k*")} == server.files
