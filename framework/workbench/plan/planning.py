"""Asks the tasks for a plan."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from framework.annotations.layouts import recognise
from framework.config.node import make_choice
from framework.config.plugins import import_plugins
from framework.errors import UserError
from framework.registry import MODELS, TASKS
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
    if model:
        tasks = {(name := Component(MODELS, make_choice(model, "MODEL")).entry.options["task"]): TASKS.get(name)}
    else:
        tasks = {name: TASKS.get(name) for name in TASKS.names()}
    classes: dict[str, Any] = {name: task for name, task in tasks.items() if inspect.isclass(task)}

    def has_own_rules(task: Any) -> bool:
        return not any(base in classes.values() and base.plan == task.plan for base in task.__mro__[1:])

    names = sorted(classes, key=lambda name: (not TASKS.is_from_plugin(name), -len(classes[name].__mro__)))
    return [classes[name].plan for name in names if has_own_rules(classes[name])]
