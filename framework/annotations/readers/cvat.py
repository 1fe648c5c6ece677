"""Reads the XML that CVAT exports as "CVAT for images 1.1"."""

import html
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

from framework.annotations import limits
from framework.annotations.object_fields import NO_VALUE
from framework.annotations.readers.coco.fields import class_name, number
from framework.annotations.readers.geometry import Point, ellipse, rectangle, rotate_points, shape
from framework.annotations.readers.tool_reader import AnnotatedImage, ToolReader, without_untagged
from framework.annotations.readers.xml_file import read_xml
from framework.registry import READERS

_WITHOUT_BOX = ("polyline", "points", "skeleton", "cuboid", "tag")
_TAG, _WITH_BOX = re.compile(rb"<tag\s"), re.compile(rb"<(box|polygon|ellipse|mask|track)\s")


@READERS.register("cvat", task="detection", tracks_files=True, fallback=True)
class Cvat(ToolReader):
    """CVAT's annotations.xml, for images"""

    def files(self) -> list[Path]:
        files = self.sniff([".xml"], b"<annotations>")
        return files if self._any_has(files, _WITH_BOX) or not self._any_has(files, _TAG) else []

    def splits_in(self, file: Path) -> list[str]:
        """Returns the subsets of a project's export, in which each image names its own."""
        found = set(re.findall(rb"<image\s[^>]*?subset=[\"']([^\"']*)", self._content(file)))
        return sorted(html.unescape(name.decode(errors="replace")) for name in found)

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        root, is_project = read_xml(self.data, file, limits.TABLE_BYTES), len(self.splits_in(file)) > 1
        if root.find("track") is not None:
            raise ValueError('it has the tracks of a video. Export it as "CVAT for images 1.1"')
        labels = (each for each in root.iterfind("meta//labels/label") if not each.findtext("parent"))
        kinds = {each.findtext("name", ""): each.findtext("type", "any") for each in labels}
        self.classes = self._declared(kinds, root) - {""}
        for image in root.iterfind("image"):
            name, subset = image.get("name", ""), image.get("subset", "")
            try:
                height, width = (round(number(image.get(side, 0), side)) for side in ("height", "width"))
                item = AnnotatedImage(f"{subset}/{name}" if is_project else name, size=(height, width), split=subset)
                self._annotate(item, image)
            except ValueError as error:
                raise ValueError(f"the image {name}: {error}") from None
            yield item

    def _declared(self, kinds: dict[str, str], root: Element) -> set[str]:
        """Returns the labels that are this reader's classes, given the kind of shape that each is for."""
        return {name for name, kind in kinds.items() if kind not in _WITHOUT_BOX}

    def _annotate(self, item: AnnotatedImage, image: Element) -> None:
        for each in image:
            if points := _points(each):
                is_outline = each.tag in ("polygon", "ellipse") or bool(_numbers(each, "rotation")[0])
                group = each.get("group_id", "0") if is_outline else "0"
                details = {"group": None if group == "0" else group, "fields": _fields(each)}
                item.shapes.append(shape(each.get("label"), points, is_outline, **details))
            elif each.tag != "tag":
                item.skip_shape(each.tag, _WITHOUT_BOX)

    def _any_has(self, files: list[Path], pattern: re.Pattern[bytes]) -> bool:
        return any(pattern.search(self._content(file)) for file in files)

    def _content(self, file: Path) -> bytes:
        return self.data.read_bytes(file).replace(b"\0", b"")  # so that patterns match UTF-16 too


@READERS.register("cvat_tags", task="classification", tracks_files=True, fallback=True)
class CvatTags(Cvat):
    """CVAT's annotations.xml, with tags for whole images"""

    def files(self) -> list[Path]:
        files = self.sniff([".xml"], b"<annotations>")
        return files if self._any_has(files, _TAG) else []

    def read_file(self, file: Path) -> Iterator[AnnotatedImage]:
        yield from without_untagged(list(super().read_file(file)))

    def _declared(self, kinds: dict[str, str], root: Element) -> set[str]:
        has_shapes = any(each.tag != "tag" for each in root.iterfind("image/*"))
        return {name for name, kind in kinds.items() if kind == "tag" or (kind == "any" and not has_shapes)}

    def _annotate(self, item: AnnotatedImage, image: Element) -> None:
        item.label = [class_name(each.get("label", "")) for each in image.iterfind("tag")]
        if not all(item.label):
            raise ValueError("a tag has no label. Give it one, or delete it")


def _fields(element: Element) -> dict[str, str]:
    """Returns those of a shape's attributes that have a value. One that the user has defined wins over CVAT's own."""
    own = [(name, element.get(name, "")) for name in ("occluded", "z_order")]
    defined = [(each.get("name", ""), (each.text or "").strip()) for each in element.iterfind("attribute")]
    return {name: text for name, text in dict(own + defined).items() if text not in NO_VALUE}


def _points(element: Element) -> list[Point]:
    (degrees,) = _numbers(element, "rotation")
    if element.tag == "box":
        x1, y1, x2, y2 = _numbers(element, "xtl", "ytl", "xbr", "ybr")
        return rotate_points(rectangle(x1, y1, x2, y2), degrees, ((x1 + x2) / 2, (y1 + y2) / 2))
    if element.tag == "ellipse":
        x, y, radius_x, radius_y = _numbers(element, "cx", "cy", "rx", "ry")
        return rotate_points(ellipse(x, y, radius_x, radius_y), degrees, (x, y))
    if element.tag == "mask":
        x, y, width, height = _numbers(element, "left", "top", "width", "height")
        return rectangle(x, y, x + width, y + height)
    pairs = (pair.partition(",") for pair in element.get("points", "").split(";") if element.tag == "polygon")
    return [(number(x, "point"), number(y, "point")) for x, _, y in pairs]


def _numbers(element: Element, *names: str) -> list[float]:
    return [number(element.get(name, 0 if name == "rotation" else None), name) for name in names]
