import numpy as np
import pytest
from PIL import Image

from framework.cli import main
from framework.tasks.drawing import draw_records
from framework.tasks.fonts import readable, text_mask

# Pairs of one length, which empty boxes would not tell apart.
NAMES = [("划痕", "凹坑"), ("貓", "雞"), ("傷あり", "傷なし"), ("흠집", "정상"), ("कमल", "नमक"), ("แมว", "หมา")]


def pixels(text, most_width=400):
    return np.asarray(text_mask(text, 20, most_width))


@pytest.mark.parametrize("names", NAMES)
@pytest.mark.parametrize("place", [{}, {"box": [10, 30, 90, 90]}])
def test_names_in_other_scripts_are_drawn_with_their_own_letters(names, place):
    assert tuple(map(readable, names)) == names
    records = [{"label": name, "score": 0.9} | place for name in names]
    first, second = (draw_records(Image.new("RGB", (100, 100)), [each], [], 1) for each in records)
    assert first != second


def test_arabic_is_joined_and_hebrew_runs_from_the_right():
    assert np.array_equal(pixels("\u0628\u0628\u0628"), pixels("\ufe91\ufe92\ufe90"))  # initial, medial and final
    vav_then_shin = pixels("\u05d5 \u05e9").any(0)
    narrow, wide = (pixels(letter).any(0).sum() for letter in "\u05d5\u05e9")
    assert narrow < np.trim_zeros(vav_then_shin).argmin() == pytest.approx(wide, abs=1)


def test_a_file_name_after_hebrew_keeps_its_order():
    assert np.array_equal(*(pixels(text)[:, :40] for text in ("\u05e9 0.png", "\u05e9 0.pnq")))


def test_a_letter_that_no_font_has_is_shown_as_its_code(caplog):
    assert readable("a\n\u3000\u1112\u1161") == "a? 하"
    assert readable("\U00018b00") == "<U+18B00>"
    assert "Khitan" in caplog.text


@pytest.mark.parametrize("text", ["", " ", "$x^$", "划痕" * 300, "W" * 99])
@pytest.mark.parametrize("most_width", [-3, 60])
def test_any_text_fits_its_width(text, most_width):
    assert pixels(text, most_width).shape[1] <= 63


@pytest.mark.filterwarnings("error:Glyph")
def test_the_pictures_of_check_data_show_the_names(tmp_path):
    for name in NAMES[0]:
        (folder := tmp_path / name / "data" / name).mkdir(parents=True)
        (other := folder.with_name("a")).mkdir()
        for number, file in enumerate([folder / "0.png", folder / "1.png", other / "2.png", other / "3.png"]):
            Image.effect_mandelbrot((32, 32), (-2, -1, number, 1), 50).save(file)
        assert main(["check-data", "--data", str(folder.parent), "--output", str(tmp_path / name / "out")]) == 0
    for picture in ("classes.png", "samples.png"):
        assert len({Image.open(tmp_path / name / "out" / picture).tobytes() for name in NAMES[0]}) == 2
