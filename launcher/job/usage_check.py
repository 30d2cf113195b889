"""Whether the bindings reached a job that has returned: what the user should hear, and what fails the run."""

import ast
import contextlib
import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from launcher.config import registry
from launcher.config.active import Usage
from launcher.config.configuration import Configuration
from launcher.config.hparams import macros_in
from launcher.config.names import links
from launcher.config.registry import Key
from launcher.config.usage_report import held_fields
from launcher.config.values import is_plain
from launcher.errors import did_you_mean
from launcher.job.loaded_job import LoadedJob, Plan
from launcher.runs.record import RecordedError

_OVERRIDDEN = "another binding took its place in every call"
_WORD = re.compile("[A-Za-z]+")


@dataclass(frozen=True)
class UsageCheck:
    unused: tuple[dict[str, str], ...] = ()
    """The record's field."""
    remarks: tuple[str, ...] = ()
    error: RecordedError | None = None


@dataclass(frozen=True)
class _Unused:
    key: str
    reason: str
    origin: str
    is_missed: bool = False
    """Whether an hparam set it, and its function ran without it."""
    is_expected: bool = False
    """Whether a later source has simply overridden its use."""


def _through_macros(configuration: Configuration, names: Iterable[str]) -> set[Key]:
    """The macros of these names, and those by which they are defined."""
    bindings = configuration.bindings
    found = [key for key in map(Key.macro, names) if key in bindings]
    for key in found:
        found += [
            each
            for each in map(Key.macro, macros_in(bindings[key].value))
            if each in bindings and each not in found
        ]
    return set(found)


def _macros_of(configuration: Configuration, keys: Iterable[Key]) -> set[Key]:
    values = [configuration.bindings[key].value for key in keys if key in configuration.bindings]
    return _through_macros(configuration, macros_in(values))


def _received(configuration: Configuration, usage: Usage) -> set[Key]:
    """The bindings that reached a call or a query."""
    bindings, used = configuration.bindings, usage.used()
    for key in sorted(bindings, key=lambda key: -len(key.scope)):
        if key in used and (outer := bindings[key].outer):  # It has given its fields to the inner scope.
            used.add(outer)
    # Gin evaluates the macros of a binding even if it then takes the caller's keyword argument instead.
    doubtful = _macros_of(configuration, (key for key in bindings if not key.is_macro and key not in used))
    supplied = [
        list(each.values()) for (_, selector), each in usage.calls.items() if selector != registry.MACRO
    ]
    sure = _macros_of(configuration, (key for key in used if not key.is_macro or key in usage.queried))
    return used - (doubtful - sure - usage.queried - _through_macros(configuration, macros_in(supplied)))


def _is_mistyped(loaded: LoadedJob, configuration: Configuration, scope: str, entered: Iterable[str]) -> bool:
    """Whether no string or reference in the job is the name of `scope`, while one is that of a like, entered scope.

    Any other scope may be one that another trial enters. Digits are ignored, since a job may number its scopes.
    """
    names = [
        link.name.rpartition("/")[0] for each in configuration.bindings.values() for link in links(each.value)
    ]
    for text in (*loaded.sources.texts().values(), (loaded.job.notebook_source or "").encode()):
        with contextlib.suppress(SyntaxError, ValueError):
            names += (str(each.value) for each in ast.walk(ast.parse(text)) if isinstance(each, ast.Constant))
    written = {word for name in names if re.fullmatch(r"[\w/]+", name) for word in _WORD.findall(name)}
    alike = difflib.get_close_matches(scope, list(entered))
    is_written = [written.issuperset(_WORD.findall(each)) for each in (scope, *alike)]
    return not is_written[0] and any(is_written[1:])


def _why_unused(loaded: LoadedJob, configuration: Configuration, usage: Usage, key: Key) -> tuple[str, bool]:
    """The reason for a parameter's binding, and whether a call that it was meant for went without it."""
    name = configuration.names.short(key.selector)
    scopes = [scope for scope, selector in usage.calls if selector == key.selector]
    within = [scope for scope in scopes if not key.scope or f"{scope}/".startswith(f"{key.scope}/")]
    if not scopes and key.selector in usage.called_before:
        return f"{name} was called only before the run had bindings, as at import", True
    if not scopes:
        return f"{name} was never called through Gin", False
    if not within:
        hint = did_you_mean(key.scope, filter(None, scopes)).replace("Did", "did")
        reason = f"{name} was never called in the scope '{key.scope}'{hint and ';'}{hint}"
        return reason, bool(hint) and _is_mistyped(loaded, configuration, key.scope, scopes)
    if any(key.parameter in usage.calls[scope, key.selector] for scope in within):
        return _OVERRIDDEN, True
    return f"the caller passed {key.parameter} itself", True


def _unused(
    loaded: LoadedJob, configuration: Configuration, usage: Usage, received: set[Key]
) -> Iterator[_Unused]:
    bindings, spell = configuration.bindings, configuration.names.spell
    reasons = {
        key: _why_unused(loaded, configuration, usage, key)
        for key in bindings
        if key not in received and not key.is_macro
    }
    missed = _macros_of(configuration, (key for key, (_, was_called) in reasons.items() if was_called))
    displaced = _through_macros(configuration, configuration.displaced)
    cut_off = _through_macros(configuration, configuration.cut_off)
    for key, binding in bindings.items():
        if key in received or configuration.is_seed(key) or binding.is_inherited:
            continue
        if not key.is_macro:
            reason, was_called = reasons[key]
        elif was_called := key in missed or key in cut_off:
            reason = "no call received a binding that uses this macro"
        else:
            reason = "what used this macro was overridden" if key in displaced else "nothing used this macro"
        is_expected = key in displaced and not was_called
        yield _Unused(spell(key), reason, binding.origin, was_called and bool(binding.typed), is_expected)


def _unused_fields(configuration: Configuration, usage: Usage, received: set[Key]) -> Iterator[_Unused]:
    """Of the bindings that did arrive."""
    bindings, used = configuration.bindings, usage.used()
    for key in sorted(received - used):  # Only inner scopes got its fields, and they may have their own.
        inner = [bindings[each] for each in bindings if each in used and each[1:] == key[1:]]
        for path in sorted(bindings[key].typed, key=str):
            if path and all(repr(each.part(path)) != repr(bindings[key].part(path)) for each in inner):
                yield _Unused(
                    configuration.spell_field(key, path), _OVERRIDDEN, bindings[key].origin, is_missed=True
                )


def _lost_bindings(configuration: Configuration, usage: Usage, inherited: Iterable[str]) -> list[str]:
    """Those of a parent's keys that could not be bound, although the job went on to call their function."""
    lost = []
    for key in inherited:
        outer, _, unscoped = key.rpartition("/")
        name, _, parameter = unscoped.rpartition(".")
        selectors = registry.matching(name) if name and not key.startswith("%") else []
        for (scope, selector), arguments in usage.calls.items():
            applies = selector in selectors and (not outer or f"{scope}/".startswith(f"{outer}/"))
            if not applies or configuration.applying(scope, selector, parameter):
                continue
            declared = registry.parameters(selector).get(parameter)
            # Gin keeps no note of a default that it cannot write.
            is_unnoted = declared and not registry.is_required(declared) and not is_plain(declared.default)
            if parameter in arguments or is_unnoted:
                lost.append(key)
    return list(dict.fromkeys(lost))


def _changed_by_constructors(configuration: Configuration, usage: Usage) -> Iterator[str]:
    typed = {
        configuration.spell_field(key, path)
        for key, binding in configuration.bindings.items()
        for path in binding.typed
        if binding.part(path) is not None  # None asks the constructor to decide.
    }
    for name, value in held_fields(configuration, usage).items():
        if name in typed:
            yield f"The constructor changed {name} to {value!r:.60}."


def check_usage(loaded: LoadedJob, plan: Plan, usage: Usage, *, resumes: bool) -> UsageCheck:
    """A resumed job may have skipped its set-up, so it is not known which bindings its result rests on."""
    configuration = plan.configuration
    received = _received(configuration, usage)
    unused = [
        *_unused(loaded, configuration, usage, received),
        *_unused_fields(configuration, usage, received),
    ]
    listed = tuple(
        {"key": each.key, "reason": each.reason, "origin": each.origin} for each in unused if not resumes
    )
    unused = [each for each in unused if not each.is_expected]
    since = " since the run was resumed" if resumes else ""
    remarks = tuple(f"Unused binding {each.key} ({each.origin}){since}: {each.reason}" for each in unused)
    remarks += tuple(_changed_by_constructors(configuration, usage))
    failing = [] if resumes else [each for each in unused if each.is_missed or loaded.options.strict]
    error = None
    if loaded.parent and (lost := _lost_bindings(configuration, usage, loaded.parent.hparams)):
        message = (
            f"the job ran without its parent's {', '.join(lost)}, since the function or its value was "
            "not known at the start. Import its module at the top of the job's file, or bind it yourself."
        )
        error = RecordedError("LostBindings", message)
    elif failing:
        message = "the job ran without " + " and ".join(f"{each.key} ({each.reason})" for each in failing)
        message += ". Let the value through, or leave it out. If only some trials use it, give those a --case"
        error = RecordedError("UnusedBindings", message)
    return UsageCheck(listed, remarks, error)
