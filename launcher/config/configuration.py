"""A job's merged bindings, as a value that does not touch Gin's global state."""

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
from launcher.config.objects.parameter_types import parameter_type
from launcher.config.registry import Key
from launcher.config.text.gin_syntax import MAX_NESTING
from launcher.config.values import Macro, Reference, is_plain, map_leaves
from launcher.errors import UsageError, did_you_mean
from launcher.seeds import check_seed


@dataclass(frozen=True, eq=False)
class Configuration:
    resolver: Resolver
    bindings: Mapping[Key, Binding]
    imports: tuple[str, ...] = ()
    seed: int = 0
    """Set by `settled()`."""
    displaced: frozenset[str] = frozenset()
    """The macros of bindings that were overridden or skipped, unless an hparam has set them since."""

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
        bindings, displaced = dict(self.bindings), self.displaced
        for key, binding in later:
            if old := bindings.pop(key, None):
                displaced |= macros_in(old.value)
            if binding.given is not None:
                displaced -= {key.scope}
            bindings[key] = binding
        return replace(self, bindings=bindings, displaced=displaced)

    def with_statements(self, statements: Iterable[Statement]) -> "Configuration":
        latest, later = dict(self.bindings), []
        for each in statements:
            latest[each.key] = self._binding(each, latest.get(each.key))
            later.append((each.key, latest[each.key]))
        return self._overridden(later)

    def _binding(self, statement: Statement, before: Binding | None) -> Binding:
        key, path, value, origin = statement.key, statement.path, statement.value, statement.origin
        if not sets_fields(key, path, value) or not is_plain(value):
            convert = partial(converted, key=key, names=self.names, warn=self.resolver.warn)
            return Binding(self._convert_or_warn(convert, value, origin), origin)
        try:
            return self.resolver.with_fields(key, path, value, origin, before)
        except UsageError as error:
            raise UsageError(f"{origin}: {error}") from None

    def with_hparams(self, hparams: Mapping[str, Any], origin: str) -> "Configuration":
        return self._overridden(self.resolver.resolve(hparams, self.macros, origin, self.bindings).items())

    def _convert_or_warn(self, convert: Callable[[Any], Any], value: Any, origin: str) -> Any:
        """Converts a value from a Gin file with `convert`, and only warns if it has the wrong type.

        Gin's syntax already says which type is meant, and existing Gin files must keep working.
        """
        if not is_plain(value):  # An object that the program bound itself.
            return value
        try:
            return convert(value)
        except UsageError as error:
            self.resolver.warn(f"{origin}: {str(error).splitlines()[0]} It is bound as written.")
            return value

    def _macro_value(self, value: Any) -> Any:
        """`value`, or if it is a macro its value, through any chain of macros."""
        for _ in self.bindings:
            if not isinstance(value, Macro) or (binding := self.bindings.get(Key.macro(value.name))) is None:
                break
            value = binding.value
        return value

    def settled(self) -> "Configuration":
        """The final configuration: macros are converted to their parameters' types, and the seed is normalised."""
        bindings = self.resolver.with_outer_fields(self.bindings)
        for macro, uses in uses_of_macros(bindings).items():
            binding = bindings[macro]
            convert = partial(convert_macro, uses=uses, names=self.names, warn=self.resolver.warn)
            if binding.given is None:
                value = self._convert_or_warn(convert, binding.value, binding.origin)
            else:
                try:
                    value = convert(binding.given)
                except UsageError as error:
                    raise UsageError(f"{binding.origin}: through %{macro.scope}, {error}") from None
            bindings[macro] = replace(binding, value=map_leaves(self.names.link, value))
        return replace(self, bindings=bindings)._with_normal_seed()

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
        origin = bindings[[*given][-1]].origin if given else "the default"
        bindings[SEED] = Binding(seed, origin)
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
        """Raises one error that lists all missing required values, before the job can fail on the first."""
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
