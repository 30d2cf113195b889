"""A job's merged bindings, as a value that does not touch Gin's global state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from launcher.config import registry
from launcher.config.gin_files import Statement
from launcher.config.hparams import SEED, Binding, Resolver, converted, is_plain, is_seed_macro, macros_in
from launcher.config.macros import for_uses, uses_of_macros
from launcher.config.names import Names, links
from launcher.config.registry import Key
from launcher.config.values import Macro, Reference, map_leaves
from launcher.errors import UsageError, did_you_mean
from launcher.seeds import check_seed

_REQUIRED = Macro("gin.REQUIRED")


@dataclass(frozen=True, eq=False)
class Configuration:
    resolver: Resolver
    bindings: Mapping[Key, Binding]
    imports: tuple[str, ...] = ()
    seed: int = 0
    """Known once the configuration is `settled`."""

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
        """`bindings` keeps the order in which they were last set."""
        bindings = dict(self.bindings)
        for key, binding in later:
            bindings.pop(key, None)
            bindings[key] = binding
        return replace(self, bindings=bindings)

    def with_statements(self, statements: Iterable[Statement]) -> "Configuration":
        def binding(statement: Statement) -> Binding:
            fit = partial(converted, key=statement.key, names=self.names, warn=self.resolver.warn)
            return Binding(self._lenient(fit, statement.value, statement.origin), statement.origin)

        return self._overridden((statement.key, binding(statement)) for statement in statements)

    def with_hparams(self, hparams: Mapping[str, Any], origin: str) -> "Configuration":
        return self._overridden(self.resolver.resolve(hparams, self.macros, origin).items())

    def _lenient(self, fit: Callable[[Any], Any], value: Any, origin: str) -> Any:
        """Gin's syntax says which type is meant, and existing files must keep working: a misfit only warns."""
        if not is_plain(value):  # An object that the program bound itself.
            return value
        try:
            return fit(value)
        except UsageError as error:
            self.resolver.warn(f"{origin}: {str(error).splitlines()[0]} It is bound as written.")
            return value

    def follow(self, value: Any) -> Any:
        """What `value` comes to through any chain of macros."""
        for _ in self.bindings:
            if not isinstance(value, Macro) or (binding := self.bindings.get(Key.macro(value.name))) is None:
                break
            value = binding.value
        return value

    def settled(self) -> "Configuration":
        """The configuration with its macros converted and its seed in one form, however they were spelled."""
        bindings = dict(self.bindings)
        for macro, uses in uses_of_macros(bindings).items():
            binding = bindings[macro]
            fit = partial(for_uses, uses=uses, names=self.names, warn=self.resolver.warn)
            if binding.given is None:
                value = self._lenient(fit, binding.value, binding.origin)
            else:
                try:
                    value = fit(binding.given)
                except UsageError as error:
                    raise UsageError(f"{binding.origin}: through %{macro.scope}, {error}") from None
            bindings[macro] = replace(binding, value=map_leaves(self.names.link, value))
        return replace(self, bindings=bindings)._seeded()

    def _seed_in(self, key: Key) -> int | None:
        """The seed that a binding gives. The job's own parameter may hold something else, such as None."""
        binding = self.bindings.get(key)
        value = self.follow(binding.value) if binding else None
        if type(value) is float and value.is_integer():
            value = int(value)
        if (
            binding is None
            or value is None
            or isinstance(value, Macro)
            or (key != SEED and type(value) is not int)
        ):
            return None
        try:
            return check_seed(value)
        except UsageError as error:
            raise UsageError(f"{binding.origin}: {error}") from None

    def _seeded(self) -> "Configuration":
        """The normal form is a macro `seed`, to which the job's parameter, if it has one, is bound."""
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
            return replace(self, seed=given[own])  # Two seeds, each with a user of its own.
        *_, seed = default if default_fits and default else 0, *given.values()  # The later binding wins.
        origin = bindings[[*given][-1]].origin if given else "the default"
        bindings[SEED] = Binding(seed, origin)
        if own not in bindings:
            takes_seed = parameter is not None and (default_fits or bool(given))
        elif isinstance(bindings[own].value, Macro) and given.get(own) == seed:
            takes_seed = False  # It comes through a macro, which would otherwise seem unused.
        else:
            takes_seed = own in given or bindings[own].value == _REQUIRED
        if takes_seed:
            bindings[own] = Binding(Macro("seed"), origin)
        return replace(self, bindings=bindings, seed=seed)

    def is_seed(self, key: Key) -> bool:
        """Whether the binding says no more than `self.seed` does."""
        value = self.bindings[key].value
        if key == SEED:
            return type(value) is int and value == self.seed
        return key == ("", self.job, "seed") and is_seed_macro(value)

    def applying(self, scope: str, selector: str, parameter: str) -> Key | None:
        """The binding that a call in `scope` gets: that of the longest scope which it begins with."""
        while (key := Key(scope, selector, parameter)) not in self.bindings:
            if not scope:
                return None
            scope = scope.rpartition("/")[0]
        return key

    def check_complete(self) -> None:
        """Names every required value that is missing, before the job would stumble over the first."""
        missing = list(dict.fromkeys(self._missing("", self.job, ())))
        for key, binding in self.bindings.items():
            for name in macros_in(binding.value):
                if name == _REQUIRED.name:
                    missing.append(self.names.spell(key))
                elif Key.macro(name) not in self.bindings and not registry.matching_constants(name):
                    hint = did_you_mean(
                        f"%{name}", (f"%{key.scope}" for key in self.bindings if key.is_macro)
                    )
                    raise UsageError(
                        f"{binding.origin}: {self.names.spell(key)} uses the macro %{name}, which has no value."
                        f"{hint}\nGive it one with: --hparams '{name}: ...'"
                    )
        if missing:
            missing = list(dict.fromkeys(missing))
            raise UsageError(
                f"no value for the required {', '.join(missing)}.\n"
                f"Bind {'them' if len(missing) > 1 else 'it'} with: "
                f"--hparams '{', '.join(f'{name}: ...' for name in missing)}'"
            )

    def _missing(self, scope: str, selector: str, callers: tuple[tuple[str, str], ...]) -> Iterator[str]:
        """Follows the calls that are certain: the job, and every `@name()` that it is given."""
        if (scope, selector) in callers:
            name = f"%{scope}" if selector == registry.MACRO else f"@{self.names.short(selector)}()"
            raise UsageError(f"{name} is defined in terms of itself. Give it a value that does not use it.")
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
        """The configuration with other values, taken as they are, for some of its bindings."""
        changed = {key: replace(self.bindings[key], value=value) for key, value in values.items()}
        return replace(self, bindings={**self.bindings, **changed})
