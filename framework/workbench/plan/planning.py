"""Asks the tasks for a plan."""

import inspect
from collections.abc import Callable, Sequence

from framework.annotations.layouts import recognise
from framework.config.node import make_choice
from framework.config.plugins import import_plugins
from framework.errors import UserError
from framework.registry import MODELS, TASKS, Entry
from framework.registry.component import Component
from framework.runtime.log import muted
from framework.runtime.seeding import preserve_random_state, reseed
from framework.tasks.plan import Plan
from framework.workbench.plan.plan_file import typed_config, without_list_entries
from framework.workbench.plan.survey import Survey


def make_plan(overrides: Sequence[str]) -> Plan:
    """Returns the plan for the data that the KEY VALUE pairs name as DATASETS.ROOT, without those pairs in it."""
    typed = typed_config(overrides)
    import_plugins(typed.PLUGINS)
    survey = Survey(typed, without_list_entries(overrides, "DATASETS"))
    if not survey.root.exists():
        raise UserError(f"The data folder {survey.root} does not exist. Check --data or DATASETS.ROOT.")
    with muted(), preserve_random_state():  # the run reads the data again, and logs what it finds
        for rules in _rules_to_ask(survey.model):
            reseed(typed.SEED, "plan")
            if plan := rules(survey):
                if survey.typed("SOLVER.MAX_EPOCHS"):
                    plan.set("SOLVER.MAX_ITER", 0, "SOLVER.MAX_EPOCHS decides the length.")
                survey.config(plan, overrides)  # refuses a plan that could not run
                return plan
    layout = recognise(survey.root, None, typed.DATASETS.FORMAT)  # its error says best why the data cannot be read
    model = f" with the model {survey.model!r}" if survey.model else ""
    raise UserError(f"No task has a plan for {layout}{model}. Name a recipe with --config.")


def _rules_to_ask(model: str | None) -> list[Callable[[Survey], Plan | None]]:
    """Returns the rules of a model's task, or else every task's, the more particular first.

    A plugin's come before the built-in ones, and a subclass's before those that it overrides.
    """
    entries = list(TASKS.entries().values())
    if model:
        entries = [TASKS.entry(Component(MODELS, make_choice(model, "MODEL")).entry.options["task"])]
    else:
        entries = [each for each in entries if not _inherits_rules(each, entries)]
    entries = [each for each in entries if inspect.isclass(each.target)]
    entries.sort(key=lambda each: (not TASKS.is_from_plugin(each.name), -len(each.target.__mro__)))
    return [each.target.plan for each in entries]


def _inherits_rules(entry: Entry, entries: list[Entry]) -> bool:
    bases = [each.target for each in entries if each.target in getattr(entry.target, "__mro__", ())[1:]]
    return any(base.plan == entry.target.plan for base in bases)
