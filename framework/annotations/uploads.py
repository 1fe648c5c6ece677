"""Relates the names under which Label Studio stores uploaded images to the files' own names."""

import re
import unicodedata

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def uploaded_names(name: str) -> set[str]:
    """Returns what may follow the prefix: `my_photo_1.jpg` for `my photo (1).jpg`.

    An accent is lost if it was uploaded as a character of its own, as macOS has it.
    """
    forms = (unicodedata.normalize(form, name).strip().replace(" ", "_") for form in ("NFC", "NFD"))
    return {name, *(re.sub(r"[^-\w.]", "", each) for each in forms)}
