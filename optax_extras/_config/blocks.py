"""From one block of a config, in any dialect, to a name and settings in our terms."""

import inspect
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from optax_extras._base.checks import brief
from optax_extras._config import text
from optax_extras._config.keys import BETAS, SPELLINGS, Extra, Key
from optax_extras._config.origins import DIALECTS, KERAS, KERAS_AFFIXES, MODULES, Dialect
from optax_extras._config.problems import Problems
from optax_extras._engine.kinds import AxisName, Text

Parameters: TypeAlias = Mapping[str, inspect.Parameter]


def fields_of(config: Mapping[Any, Any], problems: Problems, *more: Mapping[Any, Any]) -> dict[str, Any]:
    """The items of the mappings, with each key in its one spelling."""
    fields: dict[str, Any] = {}
    for key, value in (item for mapping in (config, *more) for item in mapping.items()):
        if text.spelling(key) in fields:
            problems.add(ValueError(f"the key {brief(text.spelling(key))} is given twice."))
        fields[text.spelling(key)] = value
    return fields


class Block(NamedTuple):
    """`library` is "" if the name has no module, and `None` if it has one that we do not know."""

    dialect: Dialect
    written: Any
    library: str | None
    name: str
    fields: dict[str, Any]

    @property
    def full_name(self) -> str:
        """The name as the tables of origins have it."""
        library = self.dialect.library if self.library == "" else self.library
        return f"{library}.{KERAS_AFFIXES.sub('', self.name) if library == KERAS else self.name}"


def unpack(fields: dict[str, Any], problems: Problems) -> Block | None:
    """`None` if nothing in `fields` is a name."""
    dialect = next((each for each in DIALECTS if fields.keys() >= {each.name_key, *each.needs}), None)
    if dialect is None:
        return None
    fields = dict(fields)
    written = fields.pop(dialect.name_key)
    if dialect.module_key and text.scalar(prefix := fields.pop(dialect.module_key, None)) is not None:
        written = f"{prefix}.{written}"
    module, dot, name = text.spelling(written).rpartition(".")
    library = next((each for each, path in MODULES.items() if path.fullmatch(module)), None) if dot else ""
    nested = [fields.pop(key) for key in dialect.holders if isinstance(fields.get(key), Mapping)]
    return Block(dialect, written, library, name, fields_of(fields, problems, *nested))


def _is_left_open(key: str, value: Any, parameters: Parameters) -> bool:
    kind = parameters[key].annotation if key in parameters else None
    takes_names = kind in (Text, AxisName) or key in ("labels", "shard_axes")
    return not takes_names and isinstance(value, str) and text.spelling(value) == "auto"


def _betas(key: str, value: Any, first: str, parameters: Parameters) -> Iterator[tuple[str, Any]]:
    names = [name for digit in "123" if (name := first.replace("1", digit)) in parameters]
    betas = text.listed(value)
    if not text.is_list(betas) or len(betas) != len(names):
        count = f"{len(names)} numbers" if len(names) != 1 else "one number"
        raise ValueError(
            f"`{key}` must be a list of {count} ({', '.join(names)}), got {brief(value)}."
            + " Those of the leaves that take AdamW are `adam_b1` and `adam_b2`."
            * (first == "b1" and "adam_b1" in parameters)
        )
    return zip(names, betas, strict=True)


class Settings:
    """The arguments and extras that the keys of a block set, not yet read as values."""

    def __init__(self, problems: Problems) -> None:
        self.values: dict[str | Extra, Any] = {}
        self._problems = problems
        self._sources: dict[str | Extra, str] = {}
        self._refused: set[str | Extra | None] = set()

    def read(
        self,
        name: str,
        fields: dict[str, Any],
        parameters: Parameters,
        tables: Sequence[Mapping[str, Key]],
        borrowed: Container[str] = (),
    ) -> None:
        """Reads each key as a parameter of the function `name`, or else by the first table that fits.

        The keys in `borrowed` are names of our parameters, which this block uses for something else.
        """

        def fits(entry: Key) -> bool:
            has_argument = not isinstance(entry.sets, str) or entry.sets in parameters
            return has_argument and (not entry.only or name in entry.only)

        unknown = []
        for key, value in fields.items():
            entries = (table[key] for table in tables if key in table and fits(table[key]))
            entry = Key(key) if key in parameters and key not in borrowed else next(entries, None)
            if entry is None:
                unknown.append(key)
                continue
            try:
                self._set(key, value, entry, parameters)
            except (TypeError, ValueError) as error:
                self._problems.add(error)
                self._refused.add(entry.sets)
        if unknown:
            spellings = (key for key, entry in SPELLINGS.items() if fits(entry) and SPELLINGS in tables)
            known = [*parameters, *spellings] or [key for table in tables for key in table]
            self._problems.add(text.unknown(f"key for {name}", unknown, set(known)))

    def _set(self, key: str, given: Any, entry: Key, parameters: Parameters) -> None:
        if entry.sets is not None and _is_left_open(key, given, parameters):
            raise TypeError(f"`{key}` is 'auto', which a trainer fills in for DeepSpeed. Write the value.")
        value = entry.read(key, given)
        if entry.sets is None or value is ...:
            return
        items: Iterable[tuple[str | Extra, Any]] = [
            (each, value) for each in (entry.sets, entry.also) if each
        ]
        if key in BETAS and key not in parameters:
            items = _betas(key, value, str(entry.sets), parameters)
        for target, item in items:
            if target in self._sources:
                what = target.value if isinstance(target, Extra) else f"`{target}`"
                raise ValueError(f"{self._sources[target]!r} and {key!r} both set {what}. Keep one.")
            self._sources[target], self.values[target] = key, item

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        parameters: Parameters,
        arguments: dict[str, Any],
        check: Callable[[inspect.Parameter, Any], Any],
    ) -> Any:
        """`function(**arguments)`, or `None`. It stops at one bad argument, so then `check` tries each."""
        try:
            return function(**arguments)
        except (TypeError, ValueError) as error:
            problems, before = self._problems.at(name), len(self._problems)
            for argument, value in arguments.items():
                with problems.noted():
                    check(parameters[argument], value)
            absent = [
                key for key, each in parameters.items() if each.default is each.empty and key not in arguments
            ]
            for key in absent:
                if key not in self.values and key not in self._refused:
                    problems.add(TypeError(f"`{key}` is missing, and has no default."))
            if len(problems) == before and not absent:
                self._problems.add_caught(error)
            return None
