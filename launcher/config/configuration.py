"""A job's merged bindings, as a value that does not touch Gin's global state."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from launcher.config import registry
from launcher.config.gin_files import Statement
from launcher.config.hparams import (
    REQUIRED,
    SEED,
    Binding,
    Resolver,
    applying,
    converted,
    macros_in,
    sets_fields,
)
from launcher.config.macros import convert_macro, uses_of_macros
from launcher.config.names import Names, links
from launcher.config.objects.constructed import Constructed, with_given_fields
from launcher.config.objects.parameter_types import Path, parameter_type
from launcher.config.registry import Key
from launcher.config.secrets import Secrets
from launcher.config.text.gin_syntax import MAX_NESTING
from launcher.config.values import DEFAULT, Macro, Reference, is_plain, map_leaves
from launcher.errors import UsageError, did_you_mean
from launcher.seeds import check_seed


def _leaves_out_seed(binding: Binding) -> bool:
    """Whether it sets entries of a dict one by one, and `seed` is none of them."""
    return bool(binding.fields) and all(path[:1] not in ((), ("seed",)) for path, _ in binding.fields)


def _converted(binding: Binding, convert: Callable[[Any], Any]) -> Any:
    """The binding's value, converted. Gin files give None to parameters of any type, to switch something off."""
    if binding.given is not None:
        return convert(binding.given)
    if binding.value is None or not is_plain(
        binding.value
    ):  # An object is one that the program bound itself.
        return binding.value
    try:
        return convert(binding.value)
    except UsageError:
        if binding.is_recorded:
            return binding.value
        raise


@dataclass(frozen=True, eq=False)
class Configuration:
    resolver: Resolver
    bindings: Mapping[Key, Binding]
    imports: tuple[str, ...] = ()
    seed: int = 0
    """Set by `settled()`."""
    displaced: frozenset[str] = frozenset()
    """The macros of bindings that were overridden or skipped."""
    cut_off: frozenset[str] = frozenset()
    """Those of them that an hparam has set all the same, at the time or later."""

    @property
    def names(self) -> Names:
        return self.resolver.names

    @property
    def job(self) -> str:
        assert self.names.job is not None
        return self.names.job

    @cached_property
    def macros(self) -> frozenset[str]:
        """The macros that are defined or used."""
        used = (name for binding in self.bindings.values() for name in macros_in(binding.value))
        defined = (key.scope for key in self.bindings if key.is_macro)
        return frozenset(name for name in (*used, *defined) if not registry.matching_constants(name))

    def _overridden(self, later: Iterable[tuple[Key, Binding]]) -> "Configuration":
        """Adds the `later` bindings. One that is set again moves to the end, so the order shows which is newest."""
        bindings, displaced, typed = dict(self.bindings), self.displaced, set()
        for key, binding in later:
            if old := bindings.pop(key, None):
                displaced |= macros_in(old.value) - macros_in(binding.value)
            if key.is_macro and binding.typed:
                typed.add(key.scope)
            bindings[key] = binding
        return replace(
            self, bindings=bindings, displaced=displaced, cut_off=self.cut_off | (typed & displaced)
        )

    def with_statements(self, statements: Iterable[Statement]) -> "Configuration":
        latest, later = dict(self.bindings), []
        for each in statements:
            latest[each.key] = self._binding(each, latest.get(each.key))
            later.append((each.key, latest[each.key]))
        return self._overridden(later)

    def _binding(self, statement: Statement, before: Binding | None) -> Binding:
        key, path, value, origin = statement.key, statement.path, statement.value, statement.origin
        try:
            if sets_fields(key, path, value) and is_plain(value):
                binding = self.resolver.with_fields(key, path, value, origin, before)
                return replace(binding, is_recorded=statement.is_recorded)
            binding = Binding(value, origin, is_recorded=statement.is_recorded)
            return replace(binding, value=_converted(binding, partial(converted, key=key, names=self.names)))
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    def with_hparams(self, hparams: Mapping[str, Any], origin: str) -> "Configuration":
        return self._overridden(self.resolver.resolve(hparams, self.macros, origin, self.bindings).items())

    def _macro_value(self, value: Any) -> Any:
        """`value`, or if it is a macro its value, through any chain of macros."""
        for _ in self.bindings:
            if not isinstance(value, Macro) or (binding := self.bindings.get(Key.macro(value.name))) is None:
                break
            value = binding.value
        return value

    def _followed(self, value: Any) -> Any:
        """`value` with what its macros and references stand for. None if that takes a call, or a macro has no value."""

        def follow(leaf: Any) -> Any:
            if not isinstance(leaf, Reference | Macro) or leaf is DEFAULT:
                return leaf
            if isinstance(leaf, Reference) and not leaf.evaluate:
                return registry.configurable(leaf.name.rpartition("/")[2]).wrapper
            if isinstance(leaf, Macro) and leaf != REQUIRED and registry.matching_constants(leaf.name):
                return registry.constant_value(leaf.name)
            if isinstance(leaf, Macro):
                return map_leaves(follow, self.bindings[Key.macro(leaf.name)].value)
            raise LookupError

        with contextlib.suppress(LookupError, RecursionError):
            return map_leaves(follow, value)
        return None

    def settled(self) -> "Configuration":
        """The final configuration, with converted macros, one seed, and the fields that default objects were given."""
        bindings = self.resolver.with_outer_fields({**self.bindings, **self._seed_fields()})
        for macro, uses in uses_of_macros(bindings).items():
            binding = bindings[macro]
            try:
                value = _converted(binding, partial(convert_macro, uses=uses, names=self.names))
            except UsageError as error:
                raise UsageError(f"{binding.origin}: through %{macro.scope}, {error}") from None
            bindings[macro] = replace(binding, value=map_leaves(self.names.link, value))
        return replace(self, bindings=bindings)._with_normal_seed()._with_given_fields()

    def _with_given_fields(self) -> "Configuration":
        values = {
            key: with_given_fields(
                parameter_type(key), each.value, self._followed(each.value), self.names.spell(key)
            )
            for key, each in self.bindings.items()
            if not each.is_recorded and parameter_type(key).holds_objects
        }
        return self.with_values(values) if values else self

    def _seed_fields(self) -> dict[Key, Binding]:
        """A typed seed also binds the `seed` field of each of the job's parameters, unless that field is bound.

        A Gin file's seed does not: the `config.gin` of every run has one, typed or not.
        """
        seeds = [each for key, each in self.bindings.items() if key in (SEED, Key("", self.job, "seed"))]
        if not any(each.typed or each.origin.startswith("--gin_param") for each in seeds):
            return {}
        bindings, seed = {}, None if seeds[-1].value is None else Macro("seed")
        for key in (Key("", self.job, name) for name in registry.parameters(self.job)):
            shape, before = parameter_type(key), self.bindings.get(key)
            field, value = shape.fields.get("seed"), before.value if before else DEFAULT
            if type(value) is dict:  # A dict that was bound whole has only the entries that it was given.
                is_unbound = shape.kind and "seed" not in value
                is_unbound = is_unbound or (before and before.whole is DEFAULT and _leaves_out_seed(before))
            else:
                is_unbound = value is DEFAULT and shape.default is not None
            if field and not field.fields and is_unbound:
                origin = before.origin if before and not before.is_inherited else "the seed"
                try:
                    binding = self.resolver.with_fields(key, ("seed",), seed, origin, before)
                except UsageError as error:
                    raise UsageError(f"the seed cannot be passed on: {error}") from None
                bindings[key] = replace(binding, typed=binding.typed | {("seed",)})
        return bindings

    def _seed_in(self, key: Key) -> int | None:
        """The seed that `key` is bound to, if any. The job's `seed` parameter may hold a non-seed, such as None."""
        binding = self.bindings.get(key)
        value = self._macro_value(binding.value) if binding else None
        if type(value) is float and value.is_integer():
            value = int(value)
        is_seed = type(value) is int or (key == SEED and value is not None and not isinstance(value, Macro))
        if binding is None or not is_seed:
            return None
        try:
            return check_seed(value)
        except UsageError as error:
            raise UsageError(f"{binding.origin}: {error}") from None

    def _with_normal_seed(self) -> "Configuration":
        """Puts the seed in the macro `%seed`, and binds the job's `seed` parameter, if any, to that macro."""
        bindings = dict(self.bindings)
        own = Key("", self.job, "seed")
        parameter = registry.parameters(self.job).get("seed")
        default = 0 if parameter is None or registry.is_required(parameter) else parameter.default
        default_fits = default is None or (type(default) is int and 0 <= default < 2**32)
        given = {
            key: seed for key in bindings if key in (own, SEED) and (seed := self._seed_in(key)) is not None
        }
        others = (binding.value for key, binding in bindings.items() if key != own)
        if len(set(given.values())) > 1 and any("seed" in macros_in(value) for value in others):
            return replace(self, seed=given[own])  # The two differ and both are used, so keep both.
        *_, seed = default if default_fits and default else 0, *given.values()  # The later binding wins.
        source = bindings[[*given][-1]] if given else Binding(seed, "the default")
        origin = source.origin
        bindings[SEED] = Binding(seed, origin, typed=source.typed, is_recorded=source.is_recorded)
        if own not in bindings:
            takes_seed = parameter is not None and (default_fits or bool(given))
        elif isinstance(bindings[own].value, Macro) and given.get(own) == seed:
            takes_seed = False  # Keep the user's macro, or it would be reported as unused.
        else:
            takes_seed = own in given or bindings[own].value == REQUIRED
        if takes_seed:
            bindings[own] = Binding(Macro("seed"), origin)
        return replace(self, bindings=bindings, seed=seed)

    def is_seed(self, key: Key) -> bool:
        """Whether the binding only repeats `self.seed`."""
        value = self.bindings[key].value
        if key == SEED:
            return type(value) is int and value == self.seed
        return key == ("", self.job, "seed") and isinstance(value, Macro) and value.name == "seed"

    def applying(self, scope: str, selector: str, parameter: str) -> Key | None:
        return applying(self.bindings, Key(scope, selector, parameter))

    def check_complete(self) -> None:
        """Raises if the job would lack a required value, or a field that was typed."""
        self._check_required()
        for key, binding in self.bindings.items():
            for place, read in parameter_type(key).global_reads if binding.typed else ():
                if any(path[: len(read)] == read[: len(path)] for path in binding.typed):
                    raise UsageError(
                        f"{place} reads {'.'.join(map(str, read))} from the default of {self.names.spell(key)}, "
                        "which is a global and never gets the bound value. Pass the parameter on to that code. If it "
                        "is meant to read the default, give the parameter an object of its own."
                    )
        for key, path, is_lost in self.changed_fields:
            name = self.spell_field(key, path)
            if not is_lost:
                self.resolver.warn(
                    f"The constructor changes the number in {name}. Tables show it as it was given."
                )
            elif self.bindings[key].is_typed(path):
                held = Secrets().mask(name, self.objects[key].held(path))
                raise UsageError(
                    f"{name} would be {held!r:.60}, and not the value that is given: the constructor overwrites it. "
                    "Leave it out, or have __post_init__ compute it only if it is None."
                )

    def spell_field(self, key: Key, path: Path) -> str:
        return ".".join([self.names.spell(key), *map(str, path)])

    @cached_property
    def objects(self) -> dict[Key, Constructed]:
        """The config objects that are bound, as far as they can be made before the run."""
        shapes = {key: shape for key in self.bindings if (shape := parameter_type(key)).holds_objects}
        values = {key: self._followed(self.bindings[key].value) for key in shapes}
        made = {key: Constructed.of(shapes[key], value) for key, value in values.items() if value is not None}
        return {key: each for key, each in made.items() if each}

    @cached_property
    def changed_fields(self) -> list[tuple[Key, Path, bool]]:
        """The bound fields that a constructor changes, and for each whether its value is lost."""
        return [(key, *change) for key, each in self.objects.items() for change in each.changed()]

    def _check_required(self) -> None:
        """One error lists all missing values, before the job can fail on the first."""
        missing = list(self._missing("", self.job, ()))
        for key, binding in self.bindings.items():
            missing += (
                ".".join([self.names.spell(key), *path])
                for path in parameter_type(key).missing(binding.value)
            )
            for name in macros_in(binding.value):
                if name == REQUIRED.name:
                    missing.append(self.names.spell(key))
                elif Key.macro(name) not in self.bindings and not registry.matching_constants(name):
                    hint = did_you_mean(f"%{name}", (f"%{k.scope}" for k in self.bindings if k.is_macro))
                    raise UsageError(
                        f"{binding.origin}: {self.names.spell(key)} uses the macro %{name}, which has no value."
                        f"{hint}\nGive it one with: --hparams '{name}: ...'"
                    )
        if missing := list(dict.fromkeys(missing)):
            raise UsageError(
                f"no value for the required {', '.join(missing)}.\n"
                f"Bind {'them' if len(missing) > 1 else 'it'} with: "
                f"--hparams '{', '.join(f'{name}: ...' for name in missing)}'"
            )

    def _missing(self, scope: str, selector: str, callers: tuple[tuple[str, str], ...]) -> Iterator[str]:
        """The unbound required parameters of the calls that are sure to happen: the job and its `@name()`s."""
        if (scope, selector) in callers:
            name = f"%{scope}" if selector == registry.MACRO else f"@{self.names.short(selector)}()"
            raise UsageError(f"{name} is defined in terms of itself. Give it a value that does not use it.")
        if len(callers) > MAX_NESTING:
            raise UsageError(f"macros and references are nested more than {MAX_NESTING} levels deep.")
        for name, parameter in registry.parameters(selector).items():
            key = self.applying(scope, selector, name)
            if key is None and registry.is_required(parameter) and selector != registry.MACRO:
                yield self.names.spell(Key(scope, selector, name))
            for link in links(self.bindings[key].value) if key else ():
                if isinstance(link, Macro):
                    yield from self._missing(link.name, registry.MACRO, (*callers, (scope, selector)))
                elif isinstance(link, Reference) and link.evaluate:
                    inner_scope, _, inner = link.name.rpartition("/")
                    yield from self._missing(inner_scope or scope, inner, (*callers, (scope, selector)))

    def with_values(self, values: Mapping[Key, Any]) -> "Configuration":
        """A copy in which some bindings have new values, which are not converted."""
        changed = {key: replace(self.bindings[key], value=value) for key, value in values.items()}
        return replace(self, bindings={**self.bindings, **changed})
