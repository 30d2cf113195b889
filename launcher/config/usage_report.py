"""Reports what a job used: its operative configuration and its defaults."""

import contextlib
import math
from typing import Any

from launcher.config import registry
from launcher.config.active import Usage, as_it_is_now, outline
from launcher.config.configuration import Configuration
from launcher.config.literals import Unstorable, gin_text, recorded_value, stored
from launcher.config.objects.constructed import plain_fields
from launcher.config.objects.instances import is_same
from launcher.config.objects.parameter_types import EMPTY, parameter_type
from launcher.config.registry import Key
from launcher.config.render import gin_file
from launcher.config.secrets import Secrets
from launcher.config.values import DEFAULT, is_plain, marked, without_addresses


def _unbound_fields(configuration: Configuration, usage: Usage) -> dict[str, Any]:
    """The fields that kept their defaults, in the job's parameters and in other bound ones."""
    values: dict[Key, Any] = {
        Key("", configuration.job, name): DEFAULT for name in usage.defaults[configuration.job]
    }
    used = usage.used()
    values.update({key: each.value for key, each in configuration.bindings.items() if key in used})
    return {
        ".".join([configuration.names.spell(key), *path]): field.default
        for key, value in values.items()
        if (shape := parameter_type(key)).kind or (shape.fields and not is_plain(shape.default))
        for path, field, bound in shape.leaves(value)
        if path and bound is DEFAULT and field.default is not EMPTY
    }


def _is_equal(one: Any, other: Any) -> bool:
    """A constructor may turn a list into a tuple, or an int into a float."""
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    return is_same(one, other) or ({type(one), type(other)} <= {int, float, bool} and one == other)


def held_fields(configuration: Configuration, usage: Usage) -> dict[str, Any]:
    """The fields that a constructor may have computed, or gave another value than the bound one. Secrets are masked."""
    secrets, changed = Secrets(), {}
    for key in sorted(usage.used() & usage.held.keys() & configuration.bindings.keys()):
        held = usage.held[key]
        if usage.configuration is not configuration:  # One object has served a whole batch of `--vmap`.
            held = plain_fields(made.built) if (made := configuration.objects.get(key)) else {}
        for path, field, bound in parameter_type(key).leaves(configuration.bindings[key].value):
            given = field.default if bound is DEFAULT else configuration.followed(bound)
            is_known = given is not None or bound is None or bound is DEFAULT
            if not path or path not in held or not is_known:
                continue
            is_derived = bound is DEFAULT and path[-1] in parameter_type(key).at(path[:-1]).derived
            if is_derived or not _is_equal(held[path], given):
                name = configuration.spell_field(key, path)
                with contextlib.suppress(Unstorable):
                    changed[name] = recorded_value(secrets.mask(name, held[path]), configuration.names.short)
    return changed


def _description(default: Any) -> str:
    """For a value that Gin cannot write."""
    text = getattr(default, "__name__", None) or repr(outline(default))
    return f"{' '.join(str(text).split()):.200}"


def _note(name: str, default: Any, configuration: Configuration) -> str:
    try:
        return f"{name} = {gin_text(outline(default), configuration.names.short)}"
    except Unstorable:
        return f"{name} = {_description(default)}"


def _used_values(configuration: Configuration, usage: Usage) -> tuple[dict[Key, Any], dict[Key, float]]:
    """What the job took from Gin, defaults included, and the defaults that a caller may have overridden."""
    values = {
        key: configuration.bindings[key].value for key in usage.queried if key in configuration.bindings
    }
    uncertain = {}
    for (scope, selector), arguments in usage.calls.items():
        if selector == registry.CONSTANT or not registry.matching(selector):
            continue
        for name, value in arguments.items():
            values[Key(scope, selector, name)] = (
                configuration.bindings[value].value if type(value) is Key else value
            )
        for name, parameter in registry.parameters(selector).items():
            key, default = Key(scope, selector, name), parameter.default
            if name in arguments or registry.is_required(parameter):
                continue
            # Gin keeps no note of a default that it cannot write, nor of whether the caller overrode it.
            if (scope, selector) == ("", configuration.job):
                values[key] = usage.defaults[selector][name]
            elif type(default) is float and not math.isfinite(default):
                uncertain[key] = default
    return values, uncertain


def operative_text(configuration: Configuration, usage: Usage) -> str:
    """What the job really used, defaults included, as a Gin file."""
    values, uncertain = _used_values(configuration, usage)
    secrets, noted = Secrets(), _unbound_fields(configuration, usage)
    for key in [key for key in values if not key.is_macro and not configuration.applying(*key)]:
        name, default = configuration.names.spell(key), outline(values[key])
        if secrets.mask(name, default) is not default:  # As a binding, the mask would reach the job.
            noted[name] = values.pop(key)
    notes = [_note(name, secrets.mask(name, outline(value)), configuration) for name, value in noted.items()]
    for key, default in uncertain.items():
        notes.append(f"{configuration.names.spell(key)} = {default}, unless its caller passed it")
    return gin_file(configuration, values, notes)


def used_defaults(configuration: Configuration, usage: Usage) -> dict[str, Any]:
    """The record's `defaults`: what the job used for the parameters and fields that were not bound.

    A parameter is left out if Gin cannot write its value, and such a field is described in words. Secrets are masked,
    since a default may come from the environment and be in no other file.
    """
    names, secrets, defaults = configuration.names, Secrets(), {}
    for key, value in _used_values(configuration, usage)[0].items():
        if not key.is_macro and not configuration.applying(*key):
            with contextlib.suppress(Unstorable):
                name = names.spell(key)
                defaults[name] = recorded_value(secrets.mask(name, stored(value)), names.short)
    for name, default in _unbound_fields(configuration, usage).items():
        default = secrets.mask(name, outline(default))
        try:
            defaults[name] = recorded_value(default, names.short)
        except Unstorable:
            defaults[name] = marked(without_addresses(_description(default)))
    return dict(sorted(defaults.items()))


def job_defaults(configuration: Configuration) -> dict[str, Any]:
    """The part of `used_defaults` that is known before the job is called: that of its own parameters."""
    job, parameters = configuration.job, registry.parameters(configuration.job)
    bound = {name: key for name in parameters if (key := configuration.applying("", job, name))}
    declared = {name: as_it_is_now(parameter.default) for name, parameter in parameters.items()}
    return used_defaults(configuration, Usage(calls={("", job): bound}, defaults={job: declared}))
