"""The fields of a log, their column aliases, and the assignment of a table's columns to them."""

import fnmatch
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ope._base.errors import InputError
from ope.io.names import find_column, format_option, normalize_name

type ColumnSpec = str | float | Sequence[Any] | Mapping[Any, str] | None
type ColumnSpecs = Mapping[str, ColumnSpec]  # The `columns` argument of `read_log`.

# Each field's column names in order of precedence, including those of RLlib, D4RL and Minari. "propensity"
# is not an alias, since it often means the probability of treatment instead of that of the logged action.
ALIASES = {
    "episode": "episode episode_id eps_id ep_id episode_index episode_idx trajectory trajectory_id traj_id",
    "step": "step timestep step_index step_idx t",
    "time": "",
    "action": "action actions",
    "reward": "reward rewards",
    "weight": "",
    "behavior_prob": "behavior_prob behaviour_prob behavior_probs logging_prob action_prob pscore",
    "behavior_logprob": "behavior_logprob behaviour_logprob behavior_logp action_logp action_log_probs",
    "target_prob": "target_prob target_probs",
    "target_logprob": "target_logprob target_logp",
    "target_action": "target_action",
    "q": "q",
    "action_mask": "action_mask action_masks mask",
    "observation": "observation observations obs state",
    "next_observation": "next_observation next_observations next_obs new_obs next_state",
    "terminated": "terminated terminateds terminations terminal terminals is_terminal",
    "truncated": "truncated truncateds truncations timeouts",
    "done": "done dones",
    "extra": "",
}
END_FLAGS = ("terminated", "truncated", "done")

_PER_ACTION = ("behavior_prob", "target_prob", "q", "action_mask")
_VECTORS = ("action", "target_action", "observation", "next_observation")
_SEP = r"[\s_.-]"
_TARGET = rf"target{_SEP}+(?P<policy>.+?){_SEP}+(?:(?P<kind>action|logprob)|prob(?:{_SEP}(?P<label>.+))?)"
_EXACT_ALIASES = {
    normalize_name(alias): (key, rank) for key in ALIASES for rank, alias in enumerate(ALIASES[key].split())
}
_PREFIX_ALIASES = [
    (key, rank, re.compile(alias.replace("_", f"{_SEP}*") + suffix, re.IGNORECASE | re.DOTALL))
    for keys, suffix in ((_PER_ACTION, rf"{_SEP}(.+)"), (_VECTORS, rf"(?:{_SEP}?(\d{{1,9}})|\.(.+))"))
    for key in keys
    for rank, alias in enumerate(ALIASES[key].split())
]


@dataclass
class FieldColumns:
    """The columns that are assigned to one field.

    Attributes:
        single: A column that holds the entire field.
        by_label: A column per action or vector component. There may be a `single` column too.
        is_explicit: Whether the user assigned the columns, instead of an alias matching.
        is_positional: Whether the keys of `by_label` are list indices instead of labels.
    """

    single: str | None = None
    by_label: dict[str, str] = field(default_factory=dict)
    is_explicit: bool = False
    is_positional: bool = False

    @property
    def names(self) -> list[str]:
        return [*self.by_label.values(), *([] if self.single is None else [self.single])]

    @property
    def has_labels(self) -> bool:
        return bool(self.by_label) and not self.is_positional


class FieldMap(dict[str, FieldColumns]):
    """The columns of each field. Indexing with an absent field returns no columns, and adds no key."""

    def __missing__(self, key: str) -> FieldColumns:
        return FieldColumns()

    def get_names(self, *keys: str) -> list[str]:
        return [name for key in keys for name in self[key].names]


class HeaderHints:
    """The column names to expect in a text file's header, given the user's `specs`."""

    def __init__(self, specs: ColumnSpecs) -> None:
        mentioned = {key: _extract_names(spec) for key, spec in specs.items()}
        self._names = set(_EXACT_ALIASES).union(*mentioned.values())
        self._patterns = [spec.casefold() for spec in specs.values() if isinstance(spec, str) and "*" in spec]
        self._id_names = mentioned.get("episode", set(map(normalize_name, ALIASES["episode"].split())))

    def count_matches(self, names: Sequence[str]) -> int:
        """Count the expected names among `names`, and the patterns that match several of them."""
        count = sum(len(fnmatch.filter(map(str.casefold, names), pattern)) > 1 for pattern in self._patterns)
        return count + len(self._names.intersection(map(normalize_name, names)))

    def is_label_column(self, name: str, is_measurement: bool) -> bool:
        """Return whether a column holds ids, or is neither a measurement nor a numeric field."""
        is_numeric = is_measurement or re.search("prob$|^(q|reward|step)$", (_match_alias(name) or "-")[0])
        return normalize_name(name) in self._id_names or not is_numeric


def assign_columns(columns: Collection[str], specs: ColumnSpecs, reserved: Iterable[str] = ()) -> FieldMap:
    """Assign columns to fields by `specs`, and then by alias. `reserved` columns never match an alias."""
    fields, assigned = resolve_specs(columns, specs), set(reserved)
    for key in fields:  # A column still matches its alias if it is also an extra or an observation column.
        compatible = {"extra": ALIASES, "observation": ("episode", "step", "action_mask")}.get(key, ())
        aliases = {alias for alias, (alias_key, _) in _EXACT_ALIASES.items() if alias_key in compatible}
        assigned.update(name for name in fields[key].names if normalize_name(name) not in aliases)

    matches: dict[str, list[tuple[int, str | None, str]]] = {}
    for name in columns:
        if name not in assigned and (match := _match_alias(name)) and match[0] not in fields:
            matches.setdefault(match[0], []).append((*match[1:], name))
    fields.update((key, _select_best_alias(key, candidates)) for key, candidates in matches.items())
    if fields["step"].single in ("t", "T") and not fields["step"].is_explicit and not fields["episode"].names:
        del fields["step"]  # In a bandit log, t is the treatment or the round.
    return fields


def resolve_specs(columns: Collection[str], specs: ColumnSpecs) -> FieldMap:
    """Resolve the fields that the user specified. A field that is disabled with None has no columns."""
    fields = FieldMap()
    for spec_key, spec in specs.items():
        key, label = _split_key(spec_key)
        fields.setdefault(key, FieldColumns(is_explicit=True))
        if label is not None:
            fields[key].by_label[label] = find_column(key, spec, columns)
        elif spec is not None:
            allow_several = key in (*_PER_ACTION, *_VECTORS, "extra", "episode") or key.endswith("_prob")
            fields[key] = resolve_spec(key, spec, columns, allow_several)
    return fields


def resolve_spec(key: str, spec: ColumnSpec, columns: Collection[str], allow_several: bool) -> FieldColumns:
    """Resolve a column name or, if `allow_several`, a dict of names, a list of names or a `*` pattern."""
    is_list = isinstance(spec, list | tuple) and len(spec) > 1
    if allow_several and (is_list or isinstance(spec, Mapping)):
        items = spec.items() if isinstance(spec, Mapping) else enumerate(spec)  # type: ignore[arg-type]
        by_label = {str(label): find_column(key, name, columns) for label, name in items}
        return FieldColumns(by_label=by_label, is_explicit=True, is_positional=is_list)
    if allow_several and isinstance(spec, str) and spec not in columns and spec.count("*") == 1:
        pattern = re.compile(re.escape(spec).replace(r"\*", "(.+)"), re.IGNORECASE)
        if by_label := {match[1]: match[0] for match in map(pattern.fullmatch, columns) if match}:
            return FieldColumns(by_label=by_label, is_explicit=True)
    query = spec[0] if isinstance(spec, list | tuple) and len(spec) == 1 else spec
    return FieldColumns(find_column(key, query, columns), is_explicit=True)


def get_target_name(key: str) -> str | None:
    """Return the policy's name for a field such as "target_prob" or "target_greedy_action", or else None."""
    match = re.fullmatch(r"target(?:_(.+))?_(?:prob|action)", key, re.DOTALL)
    return match and (match[1] or "target")


def _extract_names(spec: ColumnSpec) -> set[str]:
    """Return the normalized column names that `spec` may refer to, including the terms of a sum."""
    items = spec.values() if isinstance(spec, Mapping) else np.ravel(np.array(spec, dtype=object))
    names = [item for item in items if isinstance(item, str) and "*" not in item]
    return {normalize_name(term) for name in names for term in (name, *re.split("[-+]", name))} - {""}


def _match_alias(name: str) -> tuple[str, int, str | None] | None:
    """Return the field that a column name denotes, the alias's rank, and the action or component label."""
    name = re.sub(
        r"^infos?[/.](?=\w*(prob|logp|action_mask))", "", name.strip()
    )  # The prefix of D4RL and RLlib.
    if exact_match := _EXACT_ALIASES.get(normalize_name(name)):
        return *exact_match, None
    for key, rank, pattern in _PREFIX_ALIASES:
        if match := pattern.fullmatch(name):
            return key, rank, match[match.lastindex or 1]
    if match := re.fullmatch(_TARGET, name, re.IGNORECASE | re.DOTALL):
        return f"target_{match['policy']}_{(match['kind'] or 'prob').lower()}", 0, match["label"]
    return None


def _select_best_alias(key: str, candidates: list[tuple[int, str | None, str]]) -> FieldColumns:
    """Select the columns of the alias with the highest precedence, from (rank, label, name) tuples."""
    best_rank = min(rank for rank, _, _ in candidates)
    by_label: dict[Any, str] = {}
    for rank, label, name in candidates:
        if rank == best_rank and by_label.setdefault(label, name) != name:
            remedy = f"rename one, or choose with {format_option(key, name)}"
            raise InputError(f"{by_label[label]!r} and {name!r} could both be the {key}; {remedy}")
    single = by_label.pop(None, None)
    if key in _VECTORS and all(label.isdecimal() for label in by_label):
        by_label = {label: by_label[label] for label in sorted(by_label, key=int)}
    return FieldColumns(single, {} if key == "action" and single else by_label)


def _split_key(key: str) -> tuple[str, str | None]:
    """Split a key of `specs` like a column name: "target_prob_low" is the label "low" of "target_prob"."""
    if key in ALIASES:
        return key, None
    if isinstance(key, str) and (match := _match_alias(key)):
        return match[0], match[2]
    raise InputError(f"cannot map {key!r}; the fields of a log are {', '.join(ALIASES)}")
