import shutil
import subprocess
from pathlib import Path

import pytest

from framework import UserError, train
from tests.runs import TOY, train_net

SOURCE = r"""
#include <stdio.h>
#include <stdlib.h>

static void note(const char *what) {
    const char *rank = getenv("RANK");
    FILE *file = fopen("calls.txt", "a");
    fprintf(file, "%s:%s\n", what, rank ? rank : "alone");
    fclose(file);
}
void minibatch_begin_hook(void) { note("step"); }
void other(void) { note("other"); }
"""


@pytest.fixture
def library():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler, as cc")
    subprocess.run(["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", "libcount.so"], input=SOURCE, text=True, check=True)
    return "libcount.so"


def calls():
    return sorted(Path("calls.txt").read_text().split())


@pytest.mark.compiler
def test_the_function_is_called_once_a_step_on_every_rank(library):
    train_net("--config", TOY, "--num-procs", 2, "HOOKS", f"{{NAME: native_call, ARGS: {{library: {library}}}}}")
    assert calls() == ["step:0"] * 20 + ["step:1"] * 20


@pytest.mark.compiler
def test_the_symbol_and_the_event_can_be_chosen(toy, library):
    train(toy("HOOKS", {"NAME": "native_call", "ARGS": {"library": library, "symbol": "other", "event": "after_eval"}}))
    assert calls() == ["other:alone"] * 4


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"library": "./libmissing.so"}, "libmissing.so cannot be loaded"),
        ({"symbol": "absent"}, "has no function 'absent'"),
        ({"event": "before_iter"}, "Did you mean .*before_train_iter"),
    ],
)
def test_a_mistake_is_an_error_before_the_first_step(toy, library, arguments, message):
    with pytest.raises(UserError, match=message):
        train(toy("HOOKS", {"NAME": "native_call", "ARGS": {"library": library} | arguments}))
    assert not Path("output/toy/metrics.jsonl").exists()


@pytest.mark.compiler
def test_the_library_may_be_elsewhere_on_resuming(toy, library):
    for epochs, path in ((1, library), (2, shutil.copy(library, "libmoved.so"))):
        train(toy("HOOKS", {"NAME": "native_call", "ARGS": {"library": path}}, "SOLVER.MAX_EPOCHS", epochs))
    assert calls() == ["step:alone"] * 10
