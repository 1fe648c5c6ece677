from pathlib import Path

import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms import functional

from framework import ImageFile, make_data_loader
from framework.data.build import make_test_mapper, make_training_mapper
from framework.data.datasets.build import build_training_set
from framework.resolve import resolve_config
from framework.tasks.build import build_task
from tests.photos import on_photos, photo, write_photos
from tests.runs import config


def decoder(transforms, *overrides):
    write_photos()
    cfg = resolve_config(on_photos("INPUT.TRAIN_TRANSFORMS", transforms, *overrides))
    return make_training_mapper(cfg, build_training_set(cfg)).decoder_for(0)


@pytest.mark.parametrize(
    ("transforms", "size", "reduction"),
    [
        ("resize", (64, 64), 2),
        ("resize", (63, 900), 1),
        ("resize", (255, 900), 4),
        ("resize", (9000, 9000), 8),
        ("center_crop", (71, 900), 1),
        ("center_crop", (72, 900), 2),
        ("random_resized_crop", (124, 124), 1),  # its smallest part is 124 × sqrt(0.35 × 3/4) = 63.5 wide
        ("random_resized_crop", (126, 126), 2),
        ("random_resized_crop", (60, 9000), 1),
        ("[shift, resize]", (900, 900), 1),
    ],
)
def test_the_first_transform_never_gets_fewer_pixels_than_it_gives(transforms, size, reduction):
    assert decoder(transforms).reduction(size) == reduction


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_reduced_jpeg_is_turned_and_coloured_as_a_whole_one(mode, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo(400, 200).convert(mode).save("a.jpg", exif=exif, quality=95)
    whole = ImageOps.exif_transpose(Image.open("a.jpg")).convert("RGB").resize((24, 48), Image.Resampling.BILINEAR)
    reduced = decoder("resize", "INPUT.SIZE", [48, 24])(ImageFile(Path("a.jpg")))
    assert 0 < (reduced.float() - functional.pil_to_tensor(whole)).abs().mean() < 1


def test_evaluation_and_detectors_decode_whole(blocks):
    assert make_test_mapper(on_photos(), build_task(on_photos())).decoder_for(0).reduction((900, 900)) == 1
    assert decoder("resize", "INPUT.REDUCED_DECODING", False).reduction((900, 900)) == 1
    cfg = resolve_config(blocks("INPUT.TRAIN_TRANSFORMS", "resize"))
    assert make_training_mapper(cfg, build_training_set(cfg)).decoder_for({}).reduction((9000, 9000)) == 1


@pytest.mark.real_data
@pytest.mark.parametrize(("is_reduced", "mean", "worst"), [(False, 0.05, 0.2), (True, 1, 6)])
def test_coco_is_within_the_stated_levels_of_the_plain_pipeline(real_data, is_reduced, mean, worst):
    settings = ("DATASETS.ROOT", real_data / "coco", "DATALOADER.NUM_WORKERS", 0, "INPUT.REDUCED_DECODING", is_reduced)
    cfg = resolve_config(config("coco_r18", *settings))
    dataset = make_data_loader(cfg).dataset
    samples, errors = make_training_mapper(cfg, dataset), []
    for index in range(len(dataset)):
        plain = functional.resize(Image.open(dataset.describe(index)).convert("RGB"), [224, 224])
        errors.append((samples(dataset, index)[0].float() - functional.pil_to_tensor(plain)).abs().mean())
    assert torch.stack(errors).mean() < mean
    assert max(errors) < worst
