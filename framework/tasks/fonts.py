"""Finds fonts for names in any script, and draws them.

matplotlib sets the text, not Pillow. Only matplotlib falls back from font to font, and brings its own library for
joining Arabic and Indic letters.
"""

import functools
import unicodedata
from contextlib import suppress
from importlib.resources import files
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from framework.runtime.log import logger

if TYPE_CHECKING:
    from matplotlib.font_manager import FontProperties

_DEFAULT = "DejaVu Sans"  # matplotlib's own, which has accents, Greek and Cyrillic
_KURINTO = {f"Kurinto Sans {part}".strip(): f"KurintoSans{part}-Rg.ttf" for part in ("", "SC", "TC", "JP", "KR")}
_JOINERS = "\u200c\u200d"  # invisible, but part of the spelling in Persian and Indic scripts
_LEFT_TO_RIGHT = "\u200e"
_REGULAR = 400  # a font's weight
_MOST_LETTERS = 200
_LINE, _BASELINE = 1.4, 1.1  # a line's height, and its baseline's distance from its top, in font sizes


def readable(text: str) -> str:
    """Returns the text on one line, with a code such as <U+1780> for each letter that no font has."""
    letters = list(map(_readable_letter, unicodedata.normalize("NFC", text[:_MOST_LETTERS])))
    for place in reversed(range(len(letters))):
        if unicodedata.bidirectional(letters[place][0]) in ("R", "AL"):
            end = next((each for each in range(place, len(letters)) if letters[each] == " "), len(letters))
            letters.insert(end + 1, _LEFT_TO_RIGHT)  # or a "0.png" after Arabic or Hebrew would read "png.0"
            break
    return "".join(letters)


def font_families(text: str) -> list[str]:
    """Returns the fonts for a readable text, in matplotlib's order of fallback.

    The one that has most of its letters is first, since letters of different fonts do not join.
    """
    needed = {_family_of(letter) for letter in text}
    order = [each for each in dict.fromkeys([_DEFAULT, *_KURINTO, *sorted(needed)]) if each and each in needed]
    return sorted(order, key=lambda family: -sum(ord(letter) in _letters_of(family) for letter in text)) or [_DEFAULT]


@functools.lru_cache(maxsize=1024)
def text_mask(text: str, size: int, most_width: int) -> Image.Image:
    """Returns a line of text as a mask, for `Image.paste`. Sizes are in pixels, and a line too wide is cut with "…"."""
    from matplotlib.backends.backend_agg import RendererAgg

    text = shown = readable(text)
    font, ruler = _font(f"{text}…", size), RendererAgg(1, 1, dpi=72)
    while (width := ruler.get_text_width_height_descent(shown, font, ismath=False)[0]) > most_width and text:
        text = text[: min(len(text) - 1, int(len(text) * most_width / width) + 1)] if most_width > 0 else ""
        shown = f"{text}…"
    canvas = RendererAgg(int(width) + 3, round(size * _LINE), dpi=72)
    canvas.draw_text(canvas.new_gc(), 0, size * _BASELINE, shown, font, angle=0)
    return Image.fromarray(np.array(canvas.buffer_rgba())[..., 3])


def _font(text: str, size: int) -> "FontProperties":
    from matplotlib.font_manager import FontProperties

    return FontProperties(family=font_families(text), style="normal", weight="normal", size=size)


def _readable_letter(letter: str) -> str:
    if unicodedata.category(letter) == "Zs":
        return " "
    if not letter.isprintable() and letter not in _JOINERS:
        return "?"
    if _family_of(letter):
        return letter
    _warn_of_script(unicodedata.name(letter, "unnamed").split()[0].title())
    return f"<U+{ord(letter):04X}>"


@functools.cache
def _warn_of_script(script: str) -> None:
    logger.warning(
        f"No font has some {script} letters of a name, so pictures show their codes. Install a font that has them, "
        "such as Noto Sans, and delete matplotlib's font cache."
    )


@functools.cache
def _family_of(letter: str) -> str:
    """Returns the first font that has the letter, or "". The machine's own fonts come last."""
    if ord(letter) in _letters_of(_DEFAULT):
        return _DEFAULT
    return next((family for family in _fallbacks() if ord(letter) in _letters_of(family)), "")


@functools.cache
def _fallbacks() -> list[str]:
    from matplotlib.font_manager import fontManager

    regular = {font.name for font in fontManager.ttflist if (font.weight, font.style) == (_REGULAR, "normal")}
    installed = sorted(name for name in regular if not name.startswith("Last Resort"))  # whose letters are all boxes
    for name in _KURINTO.values():
        fontManager.addfont(str(files("weblate_fonts").joinpath("static", "weblate_fonts", "kurinto", "ttf", name)))
    return [*_KURINTO, *installed]


@functools.cache
def _letters_of(family: str) -> frozenset[int]:
    from matplotlib.font_manager import FontProperties, findfont, get_font

    with suppress(OSError, RuntimeError, ValueError):  # a font that has been removed or damaged
        file = findfont(FontProperties(family=[family], style="normal", weight="normal"), fallback_to_default=False)
        return frozenset(get_font(file).get_charmap())
    return frozenset()
