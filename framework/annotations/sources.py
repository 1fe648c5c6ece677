"""Finds the sources of labels in a dataset's folder, and settles which is read where there are several."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from framework.annotations.agreement import indexes_agree, layouts_agree, read_quietly
from framework.annotations.folder import DataFolder
from framework.annotations.layout import Layout
from framework.annotations.predicted import began_as_predictions
from framework.annotations.readers.shards import ShardReader
from framework.annotations.splits import matching_splits, role_of
from framework.errors import UserError, some_of
from framework.registry import Entry

_FORMAT_KEY = "DATASETS.FORMAT (for check-data, --format)"


def try_readers(data: DataFolder, entries: Iterable[Entry]) -> list[Layout]:
    """Returns a layout for each reader that fits the data."""
    readers = [(entry, entry.target(data)) for entry in entries]
    return [Layout(data, entry, reader, dict(data.stamps)) for entry, reader in readers if reader.splits]


def try_readers_quietly(data: DataFolder, entries: Iterable[Entry]) -> Iterator[Layout]:
    """Does the same, and passes over a reader that refuses the data or only guesses at it."""
    for entry in entries:
        with suppress(UserError):
            yield from (each for each in try_readers(data, [entry]) if not each.is_guess)


def by_priority(data: DataFolder, entries: Sequence[Entry]) -> tuple[list[Layout], list[Layout]]:
    """Returns the layouts of the highest priority that fit, and those of a lower one.

    Fallback readers come second, since a labelling tool's files often stay beside the export that was made from
    them. A dataset that began as predictions was made from no such files, and has no priority over them.
    """
    fallbacks = [each for each in entries if each.options["fallback"]]
    first = try_readers(data, [each for each in entries if not each.options["fallback"]])
    certain = [each for each in first if not each.is_guess]
    if all(map(began_as_predictions, certain)):
        return [*certain, *try_readers(data, fallbacks)] or first, []
    return certain, list(try_readers_quietly(data, fallbacks))


def as_one(layouts: Sequence[Layout], passed_over: Sequence[Layout]) -> Layout:
    """Returns the layout to read, with a note for each source that is left out. Layouts that differ are refused."""
    layouts = list(map(_without_copies, layouts))
    if not all(layouts_agree(layouts[0], each) for each in layouts[1:]):
        raise UserError(_describe_conflict(layouts))
    chosen = max(layouts, key=_count_images) if len(layouts) > 1 else layouts[0]
    notes = [
        (f"{each} has the same labels as {chosen}, which is read.", False) for each in layouts if each is not chosen
    ]
    for each in passed_over:
        if (is_unknown := _is_costly_to_compare(each)) or not layouts_agree(chosen, _without_copies(each)):
            text = (
                f"{each} is passed over, though its labels {'may ' if is_unknown else ''}differ from those of {chosen}."
                f" To read it instead, give `{each.entry.name}` as {_FORMAT_KEY}."
            )
            notes.append((text, True))
    return replace(chosen, notes=(*chosen.notes, *notes))


def with_each_rival_alone(layout: Layout) -> Iterator[Layout]:
    """Yields the layout once for each file that competes for a split, without the others that do."""
    for rivals in _rivals(layout):
        for kept in rivals:
            yield replace(layout, copies={name: kept for name in rivals if name != kept})


def _rivals(layout: Layout) -> list[list[str]]:
    """Returns the groups of splits of which each could be the one for a role."""
    names = list(layout.splits)
    groups = (
        [matching_splits(names, role) for role in ("train", "val", "test")] if any(map(role_of, names)) else [names]
    )
    return [group for group in groups if len(group) > 1]


def _without_copies(layout: Layout) -> Layout:
    """Reads as one split the files that compete for it and agree, such as an export that was saved twice."""
    for rivals in [] if _is_costly_to_compare(layout) else _rivals(layout):
        first = read_quietly(layout, rivals[0])
        if first and all(indexes_agree(first, read_quietly(layout, name)) for name in rivals[1:]):
            kept = max(rivals, key=lambda name: (len(read_quietly(layout, name) or ()), -len(name)))
            copies = {name: kept for name in rivals if name != kept}
            files = some_of([layout.splits[name] for name in copies], 3)
            note = f"{layout.splits[kept]} is read, and has the same labels as {files}.", False
            layout = replace(layout, copies={**layout.copies, **copies}, notes=(*layout.notes, note))
    return layout


def _is_costly_to_compare(layout: Layout) -> bool:
    """Returns whether its labels can only be read along with every image."""
    return isinstance(layout.reader, ShardReader)


def _count_images(layout: Layout) -> int:
    return sum(len(read_quietly(layout, name) or ()) for name in layout.splits)


def _describe_conflict(layouts: Sequence[Layout]) -> str:
    found = [f"  {each.entry.name}: {some_of(dict.fromkeys(each.splits.values()), 3)}" for each in layouts]
    # A file that is named as the data is read alone, without the other splits' files.
    sources = [set(each.splits.values()) for each in layouts]
    is_one_file_each = all(len(each) == 1 and each.pop().is_file() for each in sources)
    advice = f"Name {'one of those files as --data, or ' if is_one_file_each else ''}the layout as {_FORMAT_KEY}."
    data = layouts[0].data
    has_errors = any(read_quietly(each, name) is None for each in layouts for name in each.splits)
    problem = f"fits {len(layouts)} layouts, whose labels differ{' or have errors' if has_errors else ''}:"
    return "\n".join([f"{data.file or data.root} {problem}", *found, advice])
