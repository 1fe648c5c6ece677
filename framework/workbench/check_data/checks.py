"""Reads a dataset's annotations, and collects its counts, repairs and errors. It imports torch only for a task."""

import os
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

from framework.annotations.builder import Wanted
from framework.annotations.class_names import describe_untrained, untrained_classes
from framework.annotations.content import image_hashes
from framework.annotations.findings import Findings
from framework.annotations.ground_truth import Labels
from framework.annotations.holdout import describe_holdout, held_out
from framework.annotations.image_files import read_image
from framework.annotations.index import Index
from framework.annotations.label_counts import describe_tags, require_annotations, require_one_label
from framework.annotations.layout import Layout
from framework.annotations.layouts import recognise, refuse_two_readings
from framework.annotations.overlap import describe_near_overlap, describe_overlap
from framework.annotations.packs import Member
from framework.annotations.reading import read_split
from framework.annotations.repeated_validation import drop_repeated_validation
from framework.annotations.tones import Tones
from framework.annotations.trained_split import Split
from framework.config.node import Config
from framework.data.images.pixel_range import require_fitting_bands, settle_range, tones_of
from framework.errors import UserError, some_of
from framework.runtime.log import progress_bar

if TYPE_CHECKING:
    from framework.tasks.task import Task

_CHUNK = 256


@dataclass
class DataReport:
    """Holds what was found. Splits are called train, val and test where they have those roles.

    Attributes:
        splits: each split's index, where a reader has read it.
        sizes: each split's numbers of images and of annotations.
        classes: the training split's, and then the others'.
        counts: each split's annotations by class.
    """

    layout: Layout | None = None
    splits: dict[str, Index] = field(default_factory=dict)
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    counts: dict[str, Counter[str]] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    tones: Tones = field(default_factory=Tones)


def check_data(path: Path, cfg: Config, task: "Task | None", decode: bool) -> DataReport:
    """Checks a folder in a reader's layout. Without a `task`, faults that only concern masks are not errors."""
    report = DataReport()
    findings = report.findings
    with findings.collecting():
        # Readers are registered as readers of boxes, or of an image's classes.
        wanted_task = "classification" if task and "boxes" not in task.fields else "detection"
        report.layout = layout = recognise(path, wanted_task, cfg.DATASETS.FORMAT)
        if layout.has_objects and not (task or cfg.DATASETS.FORMAT):
            refuse_two_readings(layout)
        arguments = cfg.DATASETS.TRAIN[0].ARGS if cfg.DATASETS.TRAIN else {}
        wanted = Wanted(
            shapes=layout.has_objects,
            masks=bool({"masks", "contours"} & {*task.fields}) if task else layout.has_objects,
            contours=bool(task and "contours" in task.fields),
            keypoints=bool(task and "keypoints" in task.fields),
            crowd_as_instances=bool(arguments.get("crowd_as_instances")),
            images=Path(arguments["images"]) if arguments.get("images") else None,
            fields=tuple(task.object_fields if task else ()),
        )
        report.layout = layout = drop_repeated_validation(layout, wanted, Split())
        for name, split in _name_splits(layout, findings).items():
            if index := _read(layout, split, wanted, findings, masks_are_needed=task is not None):
                labels = Labels(index)
                report.splits[name], report.sizes[name] = index, (len(index), len(index.category_ids))
                report.counts[name] = Counter(labels.classes[label] for label in labels.labels.tolist())
                report.classes = list(dict.fromkeys([*report.classes, *labels.classes]))
                if not layout.has_objects and (tags := describe_tags(index)):
                    with findings.collecting():
                        if task is None:
                            findings.note(tags)
                        elif task.one_label_per_image:
                            require_one_label(index)
        cfg = cfg.clone()
        with findings.collecting():
            if line := settle_range(cfg, list(report.splits.values())[:1]):
                findings.note(line)
            require_fitting_bands(cfg, list(report.splits.values()))
        report.tones = tones_of(cfg)
        for index in report.splits.values():
            _check_images(index, report.tones, decode, findings)
        if "train" in report.splits:
            _check_fields(report, task.object_fields if task else {})
            _compare_with_training(report, layout, cfg)
    return report


def _name_splits(layout: Layout, findings: Findings) -> dict[str, str]:
    roles = {}
    for role in ("train", "val", "test"):
        with findings.collecting():
            if found := layout.choose(role, holds_out=False)[0] if role == "train" else layout.find(role):
                roles[role] = found
    repeated = ["trainval"] if "train" in roles and "val" in roles else []  # Pascal VOC's union of the two
    return roles | {name: name for name in layout.splits if name not in (*roles, *roles.values(), *repeated)}


def _read(layout: Layout, split: str, wanted: Wanted, findings: Findings, masks_are_needed: bool) -> Index | None:
    index, found = read_split(layout, split, wanted)
    if found.error_count and wanted.masks and not masks_are_needed:
        with_masks, (index, found) = found, read_split(layout, split, replace(wanted, masks=False))
        if others := [text for text in with_masks.errors() if text not in found.errors()]:
            found.repair(f"A model with masks would meet {len(others)} more errors, the first of them: {others[0]}")
    findings.add(found)
    return index


def _check_images(index: Index, tones: Tones, decode: bool, findings: Findings) -> None:
    def fault(position: int) -> str | None:
        path = index.path(position)
        try:
            if isinstance(path, Member) or path.is_file():  # the others are listed already
                image = read_image(path, index.size(position), reads_bands=tones.reads_bands)
                tones.pixels(image, len(tones.band_ranges)) if tones.band_ranges else tones.convert(image, "RGB")
        except UserError as error:
            return str(error) if str(path) in str(error) else f"{path}: {error}"
        return None

    positions = range(len(index)) if decode else index.damaged.tolist()
    with ThreadPoolExecutor(os.cpu_count()) as pool, progress_bar("Decoding", len(positions), unit="image") as bar:
        for start in range(0, len(positions), _CHUNK):
            for text in pool.map(fault, positions[start : start + _CHUNK]):
                bar.update()
                if text:
                    findings.error(text)


def _check_fields(report: DataReport, wanted: Mapping[str, str]) -> None:
    """Notes what each of DATASETS.OBJECT_FIELDS holds, and reports those that training could not read."""
    for name, kind in wanted.items():
        from framework.data.datasets.object_fields import check_field  # it imports torch, as the task has

        with report.findings.collecting():
            report.findings.note(check_field(name, kind, report.splits["train"], list(report.splits.values())))


def _compare_with_training(report: DataReport, layout: Layout, cfg: Config) -> None:
    training, findings = report.splits["train"], report.findings
    declared = Labels(training).classes
    if not report.counts["train"] and not findings.error_count:
        findings.error(f"{training.source} has no annotations, so there is nothing to train on.")
    elif unused := [repr(name) for name in declared if name not in report.counts["train"]]:
        findings.note(f"{training.source}: {len(unused)} classes have nothing to train on: {some_of(unused)}.")
    for name, counts in report.counts.items():
        is_declared = training.declares_classes or report.splits[name].declares_classes
        if untrained := [] if is_declared else untrained_classes(declared, counts):
            findings.repair(describe_untrained(report.splits[name].source, untrained))
        if unknown := some_of(map(repr, sorted(counts.keys() - declared - set(untrained)))):
            text = f"{report.splits[name].source} has classes that training does not declare: {unknown}."
            findings.error(text) if name == "val" else findings.repair(text)
    hashes = image_hashes(training)
    for name, split in (("val", "validation"), ("test", "test")):
        if index := report.splits.get(name):
            own = image_hashes(index)
            identical = describe_overlap([hashes], index, own, split)
            for overlap in filter(None, (identical, describe_near_overlap([(training, hashes)], (index, own), split))):
                findings.repair(overlap)
    if "val" in report.splits:
        if not findings.error_count:
            require_annotations(report.splits["val"])
    elif cfg.DATASETS.HOLDOUT and not findings.error_count:
        try:
            is_held = held_out(
                training, hashes, cfg.DATASETS.HOLDOUT, cfg.DATASETS.HOLDOUT_SEED, Split(), findings.note
            )
            findings.note(describe_holdout(layout, int(is_held.sum()), len(training)))
        except UserError as error:
            findings.repair(str(error))
