"""Files and locales as users really have them."""

import json
import os
from pathlib import Path

import pytest

from tests.dataset_files import write, write_image
from tests.digits import command, train_digits, write_digits
from tests.runs import TRAIN_NET, python


def test_predict_takes_an_image_of_any_suffix_and_names_the_files_that_it_leaves_out(capsys):
    write_digits()
    train_digits()
    write_image("photos/scan.jpe", 28, 28, format="JPEG")
    write_image("photos/no suffix", 28, 28, format="PNG")
    write("photos/IMG_1.heic", b"\0\0\0\x18ftypheic")
    assert command("predict", "--weights", "run/model_final.pth", "--input", "photos", "--output", "out") == 0
    assert [each["file"] for each in json.loads(Path("out/predictions.json").read_text())] == ["no suffix", "scan.jpe"]
    assert "1 files are not images or videos, and are left out: IMG_1.heic" in capsys.readouterr().out


@pytest.mark.parametrize("flags", [(), ("--decode", "--output", "out")])
def test_a_fifo_with_an_images_name_is_an_error_and_no_hang(capsys, flags):
    write_digits()
    os.mkfifo("digits/a/a.png")
    assert command("check-data", "--data", "digits", *flags) == 2
    assert "a.png is not a file" in capsys.readouterr().out


@pytest.mark.slow
def test_a_run_with_other_than_ascii_names_resumes_in_the_c_locale():
    write_digits(classes="żé")
    Path("digits/ż/0_0.png").rename("digits/ż/łódź.png")
    train_digits()
    c_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = python(TRAIN_NET, "--config", "run/config.yaml", "SOLVER.MAX_ITER", 8, env=c_locale)
    assert (result.returncode, "Resuming at step 6" in result.stdout) == (0, True), result.stdout
