import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from framework import UserError
from framework.io.archives import unpack_in_place

FOLDER = Path("outer/channel")


def write_tar(name, *members):
    """A member is a file's name, or a link's name, kind and target."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tarfile.open(FOLDER / name, "w:gz" if name.lower().endswith("gz") else "w") as archive:
        for member in members:
            entry = tarfile.TarInfo(member if isinstance(member, str) else member[0])
            if isinstance(member, str):
                entry.size = 4000
            else:
                entry.type, entry.linkname = member[1:]
            archive.addfile(entry, io.BytesIO(os.urandom(entry.size)))


def test_each_archive_is_unpacked_once_and_again_if_it_is_replaced():
    write_tar("a.TAR.GZ", "./images/é 1.jpg")
    write_tar("b.tar", "images/2.jpg")
    unpack_in_place(FOLDER)
    assert sorted(os.listdir(FOLDER / "images")) == ["2.jpg", "é 1.jpg"]
    (FOLDER / "images" / "2.jpg").unlink()
    write_tar("a.TAR.GZ", "images/3.jpg", "images/4.jpg")
    unpack_in_place(FOLDER)
    assert sorted(os.listdir(FOLDER / "images")) == ["3.jpg", "4.jpg", "é 1.jpg"]


@pytest.mark.parametrize(
    "members",
    [
        ["../escaped"],
        [("up", tarfile.SYMTYPE, ".."), "up/escaped"],
        [("up", tarfile.SYMTYPE, "{outer}"), "up/escaped"],
        [("hard", tarfile.LNKTYPE, "../escaped")],
    ],
)
def test_a_tar_cannot_write_outside_its_folder(members):
    def filled(text):
        return text.format(outer=FOLDER.parent.absolute())

    write_tar("a.tar", *(filled(each) if isinstance(each, str) else (*each[:2], filled(each[2])) for each in members))
    with pytest.raises(UserError, match=r"a\.tar cannot be unpacked.*(outside|absolute)"):
        unpack_in_place(FOLDER)
    assert os.listdir("outer") == ["channel"]


def write_zip(name):
    FOLDER.mkdir(parents=True)
    with zipfile.ZipFile(FOLDER / "a.zip", "w") as archive:
        archive.writestr(name, "")


@pytest.mark.parametrize("name", ["../escaped", "..\\escaped", "C:/escaped", "{outer}/escaped", "tar"])
def test_a_zips_escaping_path_and_a_tars_absolute_one_land_inside(name):
    outer = FOLDER.parent.absolute()
    write_tar("a.tar", f"{outer}/escaped") if name == "tar" else write_zip(name.format(outer=outer))
    unpack_in_place(FOLDER)
    (file,) = Path().rglob("*escaped")
    assert FOLDER in file.parents


def test_a_path_that_is_moved_inside_replaces_no_file():
    write_zip("../notes.txt")
    (FOLDER / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="would replace"):
        unpack_in_place(FOLDER)
    assert (FOLDER / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["a.tar", "a.tgz"])
def test_an_archive_that_is_cut_short_is_refused_every_time(name):
    write_tar(name, "1.jpg", "2.jpg")
    os.truncate(FOLDER / name, 6000)
    for _ in range(2):
        with pytest.raises(UserError, match="cannot be unpacked"):
            unpack_in_place(FOLDER)
