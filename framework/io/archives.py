"""Unpacks zip and tar files. zipfile's sanitising and tarfile's data filter keep every entry inside the folder."""

import lzma
import tarfile
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock
from tqdm import tqdm

from framework.errors import UserError, is_disk_full
from framework.io.files import write_text

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")
_DAMAGE_ERRORS = (tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError)


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_SUFFIXES) and not path.name.startswith(".") and path.is_file()


def extract(archive: Path, folder: Path) -> None:
    try:
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                names = tqdm(zipped.namelist(), desc=f"unpacking {archive.name}", unit="file", disable=None)
                zipped.extractall(folder, names)
        else:
            with tarfile.open(archive) as tarred:
                tarred.extractall(folder, filter="data")
    except (*_DAMAGE_ERRORS, OSError, RuntimeError) as error:
        reason = "The disk is full." if is_disk_full(error) else str(error).splitlines()[0]
        raise UserError(f"{archive} cannot be unpacked: {reason}") from None


def unpack_in_place(folder: Path) -> None:
    """Unpacks each archive at the top of `folder` once. Processes that call this meanwhile wait for the first."""
    try:
        with FileLock(folder / ".unpacking.lock"):
            archives = sorted(filter(is_archive, folder.iterdir()))
            if not any(folder.glob(".*.unpacked")):  # else what is there may be from an earlier start
                for archive in archives:
                    _refuse_to_replace(archive, folder)
            for archive in archives:
                done, size = folder / f".{archive.name}.unpacked", str(archive.stat().st_size)
                if not done.exists() or done.read_text(encoding="utf-8") != size:
                    print(f"Unpacking {archive}", flush=True)
                    write_text(done, "")
                    extract(archive, folder)
                    write_text(done, size)
    except OSError as error:
        raise UserError(f"Archives cannot be unpacked in {folder}: {error.strerror}.") from None


def _refuse_to_replace(archive: Path, folder: Path) -> None:
    if all(is_archive(each) or each.name.startswith(".") for each in folder.iterdir()):
        return  # listing a compressed tar takes as long as unpacking it
    with suppress(*_DAMAGE_ERRORS):  # `extract` reports it
        with zipfile.ZipFile(archive) if archive.suffix.lower() == ".zip" else tarfile.open(archive) as opened:
            names = opened.namelist() if isinstance(opened, zipfile.ZipFile) else opened.getnames()
        for name in names:
            parts = [part for part in name.split("/") if part != ".." or isinstance(opened, tarfile.TarFile)]
            if (file := folder.joinpath(*parts)).is_file():  # where `extract` would put it
                raise UserError(f"Unpacking {archive} would replace {file}. Move one of them away.")
