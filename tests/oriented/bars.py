"""Images of turned bars, with their labels as each format stores them."""

import json
from pathlib import Path

import numpy as np
import shapely
import yaml
from PIL import Image, ImageDraw
from scipy import ndimage
from shapely import affinity

from tests.dataset_files import write
from tests.runs import BLOCKS, config

PLUGIN = Path(__file__).with_name("bars_plugin.py")
CLASSES = ["blue", "green", "red"]
COLOURS = {"blue": (0, 0, 255), "green": (0, 255, 0), "red": (255, 0, 0)}
SIZE = 160, 120
# A class, the centre, the width and the height, and degrees clockwise on the screen.
SCENES = [
    [("red", 50, 45, 60, 20, 30), ("green", 115, 75, 34, 34, 20), ("blue", 40, 100, 40, 14, 0)],
    [("blue", 80, 60, 90, 18, -50), ("red", 130, 90, 20, 36, 100)],
    [("green", 60, 60, 30, 70, 45), ("red", 125, 35, 30, 28, 200)],
    [],
]


def polygon(x, y, width, height, degrees):
    """With y downwards, shapely's anticlockwise is clockwise on the screen."""
    return affinity.rotate(shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2), degrees)


def corners(*box):
    return np.array(polygon(*box).exterior.coords[:4])


def iou(first, second):
    first, second = (shapely.Polygon(np.asarray(each, dtype=float)) for each in (first, second))
    return first.intersection(second).area / first.union(second).area


def draw(bars, size=SIZE):
    image = Image.new("RGB", (4 * size[0], 4 * size[1]))
    for name, *box in bars:
        ImageDraw.Draw(image).polygon((4 * corners(*box) - 0.5).ravel().tolist(), COLOURS[name])
    return image.reduce(4)


def outlines(is_inside):
    """The (D, 4, 2) rectangles round the patches of a mask, each along its longest side that the border has not cut."""
    patches, count = ndimage.label(np.asarray(is_inside))
    found, (height, width) = [], patches.shape
    for number in range(1, count + 1):
        hull = shapely.MultiPoint(np.argwhere(patches == number)[:, ::-1] + 0.5).convex_hull
        if hull.area > 20:
            points = np.array(hull.exterior.coords)
            middles, sides = (points[1:] + points[:-1]) / 2, np.diff(points, axis=0) @ [1, 1j]
            is_inner = ((middles > 1) & (middles < [width - 1, height - 1])).all(1)
            degrees = np.angle(sides[(abs(sides) * is_inner).argmax()], deg=True)
            upright = affinity.rotate(hull, -degrees, (0, 0)).envelope.buffer(0.25, join_style="mitre")
            found.append(affinity.rotate(upright, degrees, (0, 0)).exterior.coords[:4])
    return np.reshape(found, (-1, 4, 2))


def bars(*overrides, model="oriented_fcos"):
    """The config of a tiny oriented detector, which is trained and scored on all of the folder `bars`."""
    own = {"NAME": model, "ORIENTED_HEAD": {"ARGS": {"convs": 1}}}
    return config(
        BLOCKS,
        *("PLUGINS", [str(BLOCKS.with_name("blocks_plugin.py")), str(PLUGIN)], "MODEL", own, "OUTPUT_DIR", "run"),
        *("DATASETS.ROOT", "bars", "DATASETS.HOLDOUT", 0, "INPUT.MIN_SIZE_TEST", 120, *overrides),
    )


def write_bars(layout="yolo", scenes=SCENES, size=SIZE):
    Path("bars/images").mkdir(parents=True)
    for number, scene in enumerate(scenes):
        draw(scene, size).save(f"bars/images/{number}.png")
    LAYOUTS[layout](scenes, size)


def _words(points):
    return " ".join(map(str, np.ravel(points).tolist()))


def _yolo(scenes, size, outline=corners):
    for number, scene in enumerate(scenes):
        rows = (f"{CLASSES.index(name)} {_words(outline(*box) / size)}\n" for name, *box in scene)
        write(f"bars/labels/{number}.txt", "".join(rows))
    write("bars/data.yaml", yaml.safe_dump({"train": "images", "names": CLASSES}))


def _notched(*box):
    """A closed polygon with a notch and a cut corner, whose smallest rectangle is the box."""
    a, b, c, d = corners(*box)
    return np.array([a, 0.9 * b + 0.1 * a, 0.9 * b + 0.1 * c, c, (a + c) / 2, d, a])


def _dota(scenes, size):
    for number, scene in enumerate(scenes):
        write(f"bars/labelTxt/{number}.txt", "".join(f"{_words(corners(*box))} {name} 0\n" for name, *box in scene))


def _cvat(scenes, size):
    def element(name, x, y, w, h, degrees):
        place = f'xtl="{x - w / 2}" ytl="{y - h / 2}" xbr="{x + w / 2}" ybr="{y + h / 2}"'
        return f'<box label="{name}" {place}' + (f' rotation="{degrees % 360}"/>' if degrees else "/>")

    pages = (
        f'<image name="{number}.png" width="{size[0]}" height="{size[1]}">'
        f"{''.join(element(*bar) for bar in scene)}</image>"
        for number, scene in enumerate(scenes)
    )
    write("bars/annotations.xml", f"<annotations>{''.join(pages)}</annotations>")


def _cvat_as_coco(scenes, size):
    images = [{"id": n, "file_name": f"{n}.png", "width": size[0], "height": size[1]} for n in range(len(scenes))]
    objects = [(number, *bar) for number, scene in enumerate(scenes) for bar in scene]
    annotations = [
        {"id": key, "image_id": number, "category_id": CLASSES.index(name), "segmentation": [], "area": w * h}
        | {"bbox": [x - w / 2, y - h / 2, w, h], "iscrowd": 0, "attributes": {"rotation": degrees % 360}}
        for key, (number, name, x, y, w, h, degrees) in enumerate(objects)
    ]
    categories = [{"id": label, "name": name} for label, name in enumerate(CLASSES)]
    write("bars/annotations.json", json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def _cvat_as_voc(scenes, size):
    def element(name, x, y, w, h, degrees):
        box = f"<xmin>{x - w / 2}</xmin><ymin>{y - h / 2}</ymin><xmax>{x + w / 2}</xmax><ymax>{y + h / 2}</ymax>"
        turn = f"<attributes><attribute><name>rotation</name><value>{degrees % 360}</value></attribute></attributes>"
        return f"<object><name>{name}</name><bndbox>{box}</bndbox>{turn}</object>"

    for number, scene in enumerate(scenes):
        objects = "".join(element(*bar) for bar in scene)
        write(f"bars/Annotations/{number}.xml", f"<annotation><filename>{number}.png</filename>{objects}</annotation>")


def _label_studio(scenes, size):
    def region(name, x, y, w, h, degrees):
        corner = affinity.rotate(shapely.Point(x - w / 2, y - h / 2), degrees, (x, y))
        shares = 100 * np.array([corner.x, corner.y, w, h]) / (size * 2)
        value = dict(zip(("x", "y", "width", "height"), shares.tolist(), strict=True))
        value |= {"rotation": degrees % 360, "rectanglelabels": [name]}
        return {"type": "rectanglelabels", "original_width": size[0], "original_height": size[1], "value": value}

    tasks = [
        {"data": {"image": f"images/{number}.png"}, "annotations": [{"result": [region(*bar) for bar in scene]}]}
        for number, scene in enumerate(scenes)
    ]
    write("bars/export.json", json.dumps(tasks))


def _labelme(scenes, size):
    for number, scene in enumerate(scenes):
        shapes = [{"label": name, "points": _notched(*box).tolist(), "shape_type": "polygon"} for name, *box in scene]
        write(f"bars/images/{number}.json", json.dumps({"shapes": shapes, "imagePath": f"{number}.png"}))


LAYOUTS = {
    "yolo": _yolo,
    "yolo polygons": lambda scenes, size: _yolo(scenes, size, _notched),
    "dota": _dota,
    "cvat": _cvat,
    "cvat as coco": _cvat_as_coco,
    "cvat as voc": _cvat_as_voc,
    "label studio": _label_studio,
    "labelme polygons": _labelme,
}
