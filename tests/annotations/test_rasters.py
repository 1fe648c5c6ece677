"""Every band of a TIFF or of an array is read, whichever way it is stored."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from framework import UserError
from framework.annotations.folder import DataFolder
from framework.annotations.image_files import DamagedImage, opened, read_image, shown_size
from framework.annotations.tones import Tones
from tests.band_files import save
from tests.dataset_files import write

FILE = Path("a.tif")
GDAL_NODATA = 42113


def values_of(bands, dtype="uint16"):
    return np.random.default_rng(0).integers(1, 120, (32, 48, bands)).astype(dtype)


def first(values):
    return np.moveaxis(values, 2, 0)


def with_overview_and_mask(values):
    save(FILE, values)
    tifffile.imwrite(FILE, np.ones(values.shape[:2], bool), append=True, subfiletype=4, photometric="mask")
    save(FILE, values[::2, ::2], append=True, subfiletype=1)


def pillows_pages(values):
    pages = [Image.fromarray(band) for band in first(values)]
    pages[0].save(FILE, save_all=True, append_images=pages[1:], compression="tiff_lzw")


WRITERS = {
    "interleaved": lambda values: save(FILE, values),
    "planar": lambda values: save(FILE, first(values), planarconfig="separate"),
    "lzw": lambda values: save(FILE, values, compression="lzw", predictor=True, metadata=None),
    "zstd tiles": lambda values: save(FILE, values, compression="zstd", tile=(16, 16)),
    "big-endian BigTIFF": lambda values: save(FILE, values, bigtiff=True, byteorder=">"),
    "overview and mask": with_overview_and_mask,
    "ImageJ": lambda values: tifffile.imwrite(FILE, first(values), imagej=True),
    "OME": lambda values: tifffile.imwrite(FILE, first(values), ome=True, photometric=1, metadata={"axes": "CYX"}),
    "unnamed axes": lambda values: tifffile.imwrite(FILE, values, photometric="minisblack"),
    "appended pages": lambda values: [tifffile.imwrite(FILE, band, append=True) for band in first(values)],
    "Pillow's pages": pillows_pages,
}


@pytest.mark.parametrize(("bands", "dtype"), [(2, "uint8"), (4, "uint8"), (3, "uint16"), (6, "float32")])
@pytest.mark.parametrize("layout", WRITERS)
def test_a_tiff_gives_the_values_that_were_saved(layout, bands, dtype):
    WRITERS[layout](values := values_of(bands, dtype))
    with opened(FILE) as header:
        assert (shown_size(header, None, FILE), header.bands) == ((32, 48), bands)
    np.testing.assert_array_equal(read_image(FILE), values)


@pytest.mark.parametrize("arrange", [np.asarray, first, np.asfortranarray, lambda values: first(values)[None]])
def test_an_array_may_have_its_bands_first_or_last(arrange):
    np.save("a.npy", arrange(values := values_of(6, ">f8")))
    np.testing.assert_array_equal(read_image(Path("a.npy")), values)


def test_a_small_square_may_have_more_bands_than_pixels_on_a_side():
    values = np.arange(9 * 9 * 200).reshape(9, 9, 200)
    for arranged in (values, first(values)):
        np.save("a.npy", arranged)
        np.testing.assert_array_equal(read_image(Path("a.npy")), values)


def test_16_bit_grey_is_the_same_whichever_library_decodes_it():
    values = values_of(1)[..., 0] * 500
    for options in ({}, {"compression": "zstd"}):
        tifffile.imwrite(FILE, values, **options)
        np.testing.assert_array_equal(Tones().pixels(read_image(FILE), 1)[..., 0], np.round(values / 257))


def test_an_array_of_8_bit_colours_is_an_ordinary_image():
    np.save("a.npy", values := values_of(3, "uint8"))
    np.testing.assert_array_equal(Tones().pixels(read_image(Path("a.npy")), 3), values)


@pytest.mark.parametrize("array", [np.full((4, 4), None), np.zeros(9), np.zeros((2, 3, 4, 5)), np.zeros((0, 4))])
def test_an_array_that_is_no_image_is_refused_by_its_header(array):
    np.save("a.npy", array)
    with pytest.raises(DamagedImage, match=r"a\.npy .* not numbers as"):
        read_image(Path("a.npy"))


@pytest.mark.parametrize("name", ["a.npy", "a.tif"])
def test_a_truncated_file_is_damaged(name):
    save(name, values_of(6))
    Path(name).write_bytes(Path(name).read_bytes()[:-100])
    with pytest.raises(DamagedImage, match=name):
        read_image(Path(name))


def test_too_many_bands_are_refused_before_decoding():
    with open("a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (30_000,) * 2 + (9,)}
        )
    with pytest.raises(UserError, match="9 bands or pages, and the limit at its size is 4"):
        read_image(Path("a.npy"))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_the_tags_tell_a_fourth_band_from_alpha(dtype):
    values = values_of(4, dtype)
    for extra, tones, bands in (("unspecified", Tones(), 4), ("unassalpha", Tones(), 3), ("unassalpha", BAND, 4)):
        save(FILE, values, photometric="rgb", extrasamples=[extra])
        np.testing.assert_array_equal(list(tones.bands(read_image(FILE))), first(values)[:bands])


BAND = Tones(on_grey=False, alpha_is_band=True)


def test_alpha_among_bands_marks_where_they_have_no_data():
    values = values_of(6)
    values[:4, :, 3], values[:4, :, 5] = 0, 60_000
    save(FILE, values, photometric="rgb", extrasamples=["unassalpha", "unspecified", "unspecified"])
    assert Tones().measure_bands([read_image(FILE)]) == [[1, 119]] * 5


@pytest.mark.parametrize("bands", [1, 5])
@pytest.mark.parametrize(
    ("dtype", "text"), [("int16", "-9999"), ("uint16", "65535"), ("float32", "nan"), ("float32", "-3.402823e+38")]
)
def test_no_data_is_left_out_of_the_range_and_becomes_0(bands, dtype, text, caplog):
    values = values_of(bands, dtype)
    values[:8] = np.finfo("float32").min if "e" in text else float(text)
    tifffile.imwrite(FILE, first(values), photometric=1, extratags=[(GDAL_NODATA, "s", 0, text, True)])
    assert Tones().measure_bands([read_image(FILE)]) == [[1, 119]] * bands
    pixels = Tones(band_ranges=((0, 255),) * bands).pixels(read_image(FILE), bands)
    assert not pixels[:8].any()
    np.testing.assert_array_equal(pixels[8:], values[8:])
    assert not caplog.records


def test_each_band_is_scaled_by_its_own_range():
    ramp = np.arange(256.0).reshape(16, 16, 1)
    save(FILE, (ramp * [1, 100, 1e-3, 2] + [0, 5000, -1, 7]).astype("float32"))
    ranges = Tones().measure_bands([read_image(FILE)])
    np.testing.assert_array_equal(Tones(band_ranges=ranges).pixels(read_image(FILE), 4), ramp.repeat(4, 2))


@pytest.mark.parametrize(
    ("files", "images"),
    [
        ("a.npy b.npy", "a.npy b.npy"),
        ("a.npy b.tif c.tif", "a.npy b.tif c.tif"),
        ("a.tif a.npy b.tif b.tif.npy", "a.tif b.tif"),
        ("a.jpg features.npy", "a.jpg"),
        ("images/a.jpg labels.npy", ""),
    ],
)
def test_an_array_that_only_goes_with_images_is_not_one(files, images):
    for name in files.split():
        write(f"d/{name}", b"")
    assert DataFolder(Path("d")).listing(Path("d")).images == images.split()
