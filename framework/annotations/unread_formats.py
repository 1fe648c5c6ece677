"""Names the annotation formats that no reader reads, and says what to export instead."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from framework.annotations.folder import DataFolder
from framework.errors import UserError

_FILES_SAMPLED = 3  # of each format, in one folder
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".zip")


@dataclass(frozen=True)
class _Format:
    """A format's signature: a pattern for the end of a file's lower-case path, and some for its content."""

    name: str
    path: str
    content: tuple[bytes, ...] = ()
    remedy: str = "Export the data as COCO JSON instead"


# Each of these has a folder of images for each sequence or event, so class folders are checked for them too.
LIKE_CLASS_FOLDERS = (
    _Format("VisDrone's layout", r"/annotations/[^/]+\.txt", (rb"\A\W*(-?\d+,){7}(-?\d+,-?\d+,)?\d+,?\s",)),
    _Format("WIDER FACE's list of boxes", r"_bbx_gt\.txt"),
    _Format(
        "a tracker's ground truth, as in GOT-10k, LaSOT or OTB",
        r"/groundtruth(_rect(\.\d)?)?\.txt",
        (rb"\A\W*(-?[\d.]+[, \t]+){3}\d",),
    ),
)
_FORMATS = (
    _Format("MOTChallenge's layout", r"/seqinfo\.ini"),
    _Format("MOTChallenge's layout", r"/(gt/gt|det/det)\.txt", (rb"\A\W*(-?[\d.]+, ?){6}",)),
    _Format("KITTI's layout", r"\.txt", (rb"\A\W*[A-Za-z_]+( +-?[\d.]+){14}\s",)),
    *LIKE_CLASS_FOLDERS,
    _Format("Keras YOLO's list of boxes", r"\.txt", (rb"(?im)\.(jpe?g|png)( (\d+,){4}\d+)+\s*$",)),
    _Format("Edge Impulse's format", r"\.labels", (rb'"(boundingBoxes|files)"\s*:',)),
    _Format("Supervisely's format", r"\.json", (rb'"classTitle"\s*:',)),
    _Format("Cityscapes' layout", r"_polygons\.json", (rb'"imgHeight"\s*:',)),
    _Format("BDD100K's format", r"\.json", (rb'"(box2d|poly2d)"\s*:',)),
    _Format("Datumaro's format", r"\.json", (rb'"items"\s*:', rb'"label_id"\s*:')),
    _Format("V7 Darwin's JSON", r"\.json", (rb'"annotations"\s*:', rb'"bounding_box"\s*:')),
    _Format("VoTT's JSON", r"\.json", (rb'"asset"\s*:', rb'"boundingBox"\s*:')),
    _Format("Label Studio's JSON-MIN", r"\.json", (rb'"annotation_id"\s*:',), "Export it as JSON instead"),
    _Format("Label Studio's CSV", r"\.[ct]sv", (rb"\A.*annotation_id", rb"\A.*lead_time"), "Export it as JSON instead"),
    _Format("VIA's CSV", r"\.csv", (rb"region_shape_attributes",), "Export it as JSON instead"),
    _Format("VIA 3's project", r"\.json", (rb'"vid"\s*:', rb'"xy"\s*:')),
    _Format("a SageMaker Ground Truth manifest", r"\.(manifest|jsonl?)", (rb'"source-ref"\s*:',)),
    _Format("PaliGemma's or Florence-2's JSONL", r"\.jsonl", (rb'"suffix"\s*:', rb"<loc_?\d+>")),
    _Format("a TFRecord file", r"\.(tfrecords?|record|tfrec)(-\d+-of-\d+)?"),
    _Format("Labelbox's or Ultralytics' NDJSON", r"\.ndjson"),
    _Format("what `save_to_disk` writes", r"\.arrow", (), "Export the data with `to_parquet` instead"),
)


def describe_unread_format(
    data: DataFolder, folders: Iterable[Path] | None = None, formats: Iterable[_Format] = _FORMATS
) -> str | None:
    """Returns a message that names one of the `formats` under `folders`, or anywhere in the data, if there is one."""
    if folders is None:
        files = data.files("")
    else:
        files = [at / name for top in folders for at, listing in data.walk(top) for name in listing.others]
    paths = [f"/{file.as_posix().lower()}" for file in files]
    for known in formats:
        pattern, sampled = re.compile(f"(?:{known.path})$"), Counter[Path]()
        for file in (file for file, path in zip(files, paths, strict=True) if pattern.search(path)):
            sampled[file.parent] += 1
            # One image's file may have no objects, and so no signature. Those at the top are few, and of any kind.
            if sampled[file.parent] <= _FILES_SAMPLED * (30 if file.parent == data.root else 1):
                with suppress(UserError):
                    sample = data.sample(file, 8192) if known.content else b""
                    if all(re.search(each, sample) for each in known.content):
                        return f"{file} looks like {known.name}, which is not read. {known.remedy}."
    return None


def describe_packed_data(data: DataFolder) -> str | None:
    """Returns a message about parquet files or archives, where those are all that the data has."""
    if files := data.files(".parquet"):
        return (
            f"{files[0]} looks like parquet. That needs pip install 'visionrig[parquet]', a column of images, and "
            "`label` or `objects`."
        )
    if (files := data.files(*_ARCHIVES)) and (data.file or not any(data.image_names())):
        return f"{files[0]} looks like an archive, and no shard with each image beside its .cls or .json. Unpack it."
    return describe_zipped_labels(data)


def describe_zipped_labels(data: DataFolder) -> str | None:
    """Returns a message about a zip file that holds annotation files, as a labelling tool's download does."""
    stems = {Path(name).stem for name in data.image_names()} if data.files(".zip") else set()
    for file in data.files(".zip"):
        with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
            for member in map(Path, archive.namelist()):
                if member.suffix in (".xml", ".json", ".csv") or (member.suffix == ".txt" and member.stem in stems):
                    return f"{file} holds {member.name}, which may be labels. Unpack it, or move it away."
    return None
