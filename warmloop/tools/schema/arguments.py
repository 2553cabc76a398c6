"""Checking arguments against a repaired schema takes bounded work, whoever wrote the schema.

jsonschema does the checking. The keywords in which it could run away (`$ref`, `uniqueItems` and all that
match patterns) are replaced here, and every keyword draws on one budget.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import islice
from typing import Any, TypeAlias

from jsonschema import Draft202012Validator, ValidationError, validators

from warmloop.conversation.encoding import Json, from_model, to_text
from warmloop.tools.schema.patterns import matches
from warmloop.tools.schema.vocabulary import COMBINATORS, FOREIGN_PATTERN, MAX_DEPTH, Schema, is_too_deep, referent

Problem: TypeAlias = tuple[Sequence[str | int], str]
"""Where in the arguments, and what is wrong there."""

MAX_KEYWORDS = 200_000
_SHOWN = 5
_Errors: TypeAlias = Iterator[ValidationError]
_Keyword: TypeAlias = Callable[[Any, Any, Any, Any], _Errors]


class InvalidArgumentsError(ValueError):
    """Arguments don't fit a tool's schema. The message is short, and meant for the model."""


class OverBudgetError(Exception):
    """A check took more than `MAX_KEYWORDS` steps."""


def find_problems(schema: Json, arguments: Json) -> list[Problem]:
    """The first few ways in which the arguments fail a repaired schema."""
    if is_too_deep(arguments):
        return [((), f"they are nested more than {MAX_DEPTH} levels deep")]
    try:
        with checking(schema):
            errors = _first(_validator.descend(arguments, schema))
    except RecursionError:
        return [((), "they lead too deep into the schema to be checked")]
    except OverBudgetError:
        return [((), "they are too much to check at once, so send less in each call")]
    return [(tuple(error.path), error.message) for error in errors]


@contextmanager
def checking(root: Json) -> Iterator[Callable[[Schema, object], bool]]:
    """Gives a test of whether a value fits a part of a repaired schema. All such tests share one budget."""
    check = _Check(root)

    def fits(schema: Schema, value: object) -> bool:
        check.spend(1)
        check.verdicts.clear()  # they go by ids, which a value that is gone may have passed on
        return next(_validator.descend(value, schema), None) is None

    token = _check.set(check)
    try:
        yield fits
    finally:
        _check.reset(token)


def describe_problems(problems: Sequence[Problem], aliases: Mapping[str, str] | None = None) -> str:
    """Tell the model what is wrong and where, under the keys that it was shown."""
    lines = [_describe(problem, aliases or {}) for problem in problems[:_SHOWN]]
    more = "; and more" if len(problems) > _SHOWN else ""
    return f"Invalid arguments: {'; '.join(lines)}{more}."


def _describe(problem: Problem, aliases: Mapping[str, str]) -> str:
    path, text = problem
    steps = [aliases.get(str(path[0]), path[0]), *path[1:]] if path else []
    where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    return f"{_cut(where, 100)}: {_cut(text, 300)}" if where else _cut(text, 300)


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


@dataclass
class _Check:
    """The state of one check, which jsonschema has no way to hand to a keyword."""

    root: Json
    verdicts: dict[tuple[str, int], list[ValidationError]] = field(default_factory=dict)
    skipped_patterns: int = 0
    keywords: float = 0

    def spend(self, keywords: float) -> None:
        self.keywords += keywords
        if self.keywords > MAX_KEYWORDS:
            raise OverBudgetError


_check: ContextVar[_Check] = ContextVar("check")


def _first(errors: Iterable[ValidationError]) -> list[ValidationError]:
    return list(islice((plain for error in errors for plain in _plain(error)), _SHOWN + 1))


def _plain(error: ValidationError) -> list[ValidationError]:
    """The error as short ones with full paths. Where no branch fits, those of the branch that was meant."""
    path, message = error.absolute_path, error.message
    if error.context:
        branches: dict[object, list[ValidationError]] = {}
        for cause in error.context:
            branches.setdefault(cause.relative_schema_path[0] if cause.validator else None, []).append(cause)
        likely = [causes for causes in branches.values() if not any(map(_rules_out, causes))]
        if len(likely) == 1:
            return _first(likely[0])
        firsts = [_plain(causes[0])[0] for causes in islice(likely or branches.values(), _SHOWN)]
        reasons = dict.fromkeys(_describe((list(e.path)[len(path) :], e.message), {}) for e in firsts)
        message = f"fits none of the allowed forms ({' | '.join(reasons)})"
    else:
        value = repr(error.instance)
        message = message.replace(value, _cut(value, 60), 1) + _why_unparsed(error)
    return [ValidationError(message, validator=error.validator, path=path)]


def _why_unparsed(error: ValidationError) -> str:
    """For a string that looks like the object or the array that was wanted, what kept it from being read as one."""
    if error.validator == "type" and isinstance(error.instance, str) and error.instance.lstrip().startswith(("{", "[")):
        try:
            from_model(error.instance)
        except (ValueError, RecursionError) as fault:
            return f" (it is a string, and not valid JSON either: {fault})"
    return ""


def _rules_out(error: ValidationError) -> bool:
    """Whether the error shows that the model meant another branch: one of another type, or another tag."""
    is_tag = error.validator in ("const", "enum") and len(error.relative_path) == 1
    return is_tag or (error.validator == "type" and not error.relative_path)


def _ref(validator: Any, reference: str, instance: object, schema: Json) -> _Errors:
    check = _check.get()
    key = (reference, id(instance))
    if key not in check.verdicts:
        check.verdicts[key] = []  # a reference that comes back to itself adds nothing
        check.verdicts[key] = _first(validator.descend(instance, referent(check.root, reference)))
    for error in check.verdicts[key]:  # copies, since jsonschema adds to an error's path
        yield ValidationError(error.message, validator=error.validator, path=error.path)


def _matches(pattern: str, text: str) -> bool | None:
    found = matches(pattern, text)
    _check.get().skipped_patterns += found is None
    return found


def _exclusion(keyword: str, complaint: str) -> _Keyword:
    """`not` and `oneOf` fail when a subschema passes, which it may do only because a pattern was skipped."""

    def apply(validator: Any, rule: object, instance: object, schema: Json) -> _Errors:
        skipped = _check.get().skipped_patterns
        for error in Draft202012Validator.VALIDATORS[keyword](validator, rule, instance, schema):
            if error.context:
                yield error
            elif _check.get().skipped_patterns == skipped:
                yield ValidationError(f"{complaint} {to_text(rule)}")

    return apply


def _pattern(validator: Any, pattern: str, instance: object, schema: Json) -> _Errors:
    if isinstance(instance, str) and _matches(pattern, instance) is False:
        yield ValidationError(f"{instance!r} does not match {pattern}")


def _pattern_properties(validator: Any, patterns: Json, instance: object, schema: Json) -> _Errors:
    for key, value in instance.items() if isinstance(instance, dict) else ():
        for pattern, inner in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value, inner, path=key)


def _others(validator: Any, rule: Schema, instance: object, *declarers: Json) -> _Errors:
    """Apply the rule to each property that none of the declarers names."""
    for key, value in instance.items() if isinstance(instance, dict) else ():
        if any(key in each.get("properties", ()) for each in declarers):
            continue
        if any(_matches(p, key) is not False for each in declarers for p in each.get("patternProperties", ())):
            continue
        if rule is False:
            yield ValidationError("unexpected, so leave it out", path=[key])
        else:
            yield from validator.descend(value, rule, path=key)


def _unevaluated_properties(validator: Any, rule: Schema, instance: object, schema: Json) -> _Errors:
    """Counts a property as evaluated if any branch names it, whether or not that branch fits."""
    parts = {id(schema): schema}
    unread = [schema]
    while unread:
        part = unread.pop()
        inner = [branch for keyword in COMBINATORS for branch in part.get(keyword, ())]
        inner += [
            part.get("if"),
            part.get("then"),
            part.get("else"),
            *part.get("dependentSchemas", {}).values(),
        ]
        inner += [referent(_check.get().root, part["$ref"])] if "$ref" in part else []
        fresh = {id(each): each for each in inner if isinstance(each, dict) and id(each) not in parts}
        parts |= fresh
        unread += fresh.values()
    if all(part.get("additionalProperties", False) is False for part in parts.values()):
        yield from _others(validator, rule, instance, *parts.values())


def _required(validator: Any, names: list[str], instance: object, schema: Json) -> _Errors:
    if isinstance(instance, dict):
        yield from (ValidationError("required but missing", path=[n]) for n in names if n not in instance)


def _multiple_of(validator: Any, step: float, instance: Any, schema: Json) -> _Errors:
    is_number = type(instance) is int or (type(instance) is float and math.isfinite(instance))
    if is_number and Fraction(str(instance)) % Fraction(str(step)):  # in binary, 0.01 doesn't divide 19.99
        yield ValidationError(f"{instance!r} is not a multiple of {step}")


def _unique_items(validator: Any, unique: bool, instance: object, schema: Json) -> _Errors:
    if unique and isinstance(instance, list) and len(set(map(_frozen, instance))) < len(instance):
        yield ValidationError("an item is repeated")


def _frozen(value: Any) -> Hashable:
    if isinstance(value, dict):
        return frozenset((key, _frozen(inner)) for key, inner in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list) else (type(value) is bool, value)


def _metered(keyword: _Keyword) -> _Keyword:
    def apply(validator: Any, rule: object, instance: object, schema: Json) -> _Errors:
        _check.get().spend(1 + (len(rule) / 10 if isinstance(rule, (dict, list)) else 0))
        return keyword(validator, rule, instance, schema)

    return apply


_KEYWORDS: dict[str, Any] = {
    **Draft202012Validator.VALIDATORS,
    "$ref": _ref,
    "not": _exclusion("not", "must not fit"),
    "oneOf": _exclusion("oneOf", "fits more than one of"),
    "pattern": _pattern,
    FOREIGN_PATTERN: _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _others,
    "unevaluatedProperties": _unevaluated_properties,
    "required": _required,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
}
del _KEYWORDS["unevaluatedItems"]  # jsonschema's follows references without a bound
# One validator descends into every schema, since to make one takes longer than most checks do.
_validator: Any = validators.create({}, {name: _metered(keyword) for name, keyword in _KEYWORDS.items()})(True)
