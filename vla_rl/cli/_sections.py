"""Merge one section of a config, such as `algorithm`: which part it is, and that part's arguments."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from vla_rl._settings.fields import rules
from vla_rl._support.errors import UserError, check_choice
from vla_rl.cli._classes import UserSection
from vla_rl.cli._layers import NAME, Layer, head, overlay
from vla_rl.cli._parts import TARGET, Choice, Config, Group


class Selection(NamedTuple):
    """A built-in part, a user's class in the place of one, or nothing."""

    choice: Choice | None
    user_class: str | None = None

    def is_same_part(self, other: "Selection") -> bool:
        """Return whether values that were meant for one are meant for the other."""
        if self.user_class or other.user_class:
            return self.user_class == other.user_class
        return self.choice == other.choice


class Plan(NamedTuple):
    """The part that was selected last, and the layers of its arguments, defaults first."""

    selection: Selection
    layers: list[Layer]
    own_keys: set[str]  # those that were given for this very part

    def section(self, values: Config) -> Config:
        """Return the section of a config for this part, with these arguments."""
        choice, user_class = self.selection
        if user_class:
            replaced = choice.defaults if choice else {}
            return UserSection({TARGET: user_class, **values}, values.keys() - self.own_keys, replaced)
        return {TARGET: choice.target, **values} if choice and choice.target else values


def plan_section(group: Group, layers: Sequence[Layer], prefix: str) -> Plan | None:
    """Return the plan for a section, given the layers of its keys. There is none if no part is selected."""
    selection = Selection(group.by_name[group.default] if group.default else None)
    selections = []
    for layer in layers:
        selection = select(group, layer, selection, prefix)
        selections.append(selection)

    kept = [Layer(_starting_values(selection))]
    own_keys: set[str] = set()
    for layer, earlier in zip(layers, selections, strict=True):
        if earlier.is_same_part(selection):
            kept.append(layer.without([NAME, TARGET]))
            own_keys.update(map(head, kept[-1].values))
        else:
            kept.append(_carried_over(layer, earlier, selection))
    _check_keys(group, kept, selection, prefix)
    return Plan(selection, kept, own_keys) if any(selection) else None


def merge_section(group: Group, layers: Sequence[Layer], prefix: str) -> Config | None:
    """Return a section that has no section inside it, or None if no part is selected."""
    plan = plan_section(group, layers, prefix)
    return None if plan is None else plan.section(overlay(plan.layers, prefix))


def select(group: Group, layer: Layer, earlier: Selection, prefix: str) -> Selection:
    """Return the part that is selected after this layer."""
    if group.fixed:
        layer.check_keys(group.choices[0].defaults, prefix)
        return earlier
    selection = Selection(_named_choice(group, layer.values[NAME])) if NAME in layer.values else earlier
    if TARGET not in layer.values:
        return selection
    target = layer.values[TARGET]
    check_class_name(target, prefix)
    built_in = group.with_target(target)
    if not built_in:
        return Selection(selection.choice, target)
    fitting = [choice for choice in built_in if choice.describes(layer.values)] or built_in
    return Selection(selection.choice if selection.choice in fitting else fitting[0])


def check_class_name(target: object, prefix: str) -> None:
    """Refuse a `_target_` that cannot be the name of a class."""
    if not (isinstance(target, str) and all(part.isidentifier() for part in target.split("."))):
        raise UserError(f"{prefix}{TARGET} must name a class, as in my_module.MyClass, not {target!r}.")


def _named_choice(group: Group, name: object) -> Choice | None:
    if isinstance(name, Choice):  # a progress model's name has been read already
        return name
    if name is None and group.default is None:
        return None
    if not group.choices:
        raise _needs_class(group)
    check_choice(group.name, "null" if name is None else name, group.by_name)
    return group.by_name[str(name)]


def _needs_class(group: Group) -> UserError:
    return UserError(f"{group.name} is a class of your own. Name it, as in {group.name}.{TARGET}=my_module.MyClass.")


def _starting_values(selection: Selection) -> Config:
    if selection.choice is None:
        return {}
    if selection.user_class:  # it has defaults of its own
        return {**selection.choice.presets, **selection.choice.identity}
    return selection.choice.defaults


def _carried_over(layer: Layer, earlier: Selection, final: Selection) -> Layer:
    """What remains of values for a part that a later layer replaced: those that the new part has a key for."""
    if earlier.user_class:
        return Layer({})
    meant_for = earlier.choice.defaults if earlier.choice else {}
    dropped = {NAME, TARGET}
    if not final.user_class:  # a user's class is asked which it takes, once it has been imported
        dropped.update(meant_for.keys() - _starting_values(final).keys())
        dropped.update(final.choice.identity if final.choice else ())
    values = layer.without(dropped).values
    if TARGET in layer.values:  # a record lists the old part's defaults too, which nobody asked for
        values = {key: value for key, value in values.items() if key not in meant_for or value != meant_for[key]}
    return replace(layer, values=values)


def _check_keys(group: Group, layers: Sequence[Layer], selection: Selection, prefix: str) -> None:
    if selection.user_class:
        return
    for layer in layers:
        if selection.choice:
            layer.check_keys(rules(selection.choice.settings) or [TARGET], prefix)
        elif layer.values and not group.choices:
            raise _needs_class(group)
        elif layer.values and group.name != "model":
            key = prefix + next(iter(layer.values))
            raise UserError(f"Unknown key {key!r}. First choose one of {group.name}={', '.join(group.by_name)}.")
