"""The `ope` command."""

import json
import math
import os
import re
import shlex
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, fields
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal

import tyro

import ope
from ope import report
from ope._base import plugins
from ope._base.atomic import open_atomic
from ope._base.stdout import print_output
from ope.io.names import find_column
from ope.report.strict_json import format_json
from ope.report.terminal import escape_controls

USAGE = """usage: ope evaluate LOG [OPTIONS]

Estimate the value of a target policy from a log of a behavior policy.
`ope evaluate --help` lists the options."""

_LARGE_FILE_BYTES, _LARGE_LOG_STEPS = 200_000_000, 2_000_000  # Above these, a status message is printed.
# An option is passed to `evaluate` under its name, unless it is the command's or goes to `read_log`.
_COMMAND_OPTIONS = {"log", "target", "columns", "plan", "json", "report"}
_NO_CLUSTER = "off"
_READ_OPTIONS = {"action_labels", "action_bounds", "observation_kind", "estimate_propensities"}
_READ_OPTIONS |= {"encoding", "sheet", "infos"}
_MULTI_COLUMN_FIELDS = {"observation", "next_observation", "action", "reward", "episode", "extra", "q"}
_MULTI_COLUMN_FIELDS |= {"action_mask"}


def _configure_flag(metavar: str) -> Any:
    """Set a flag's metavar, and omit an empty default from its help."""
    return tyro.conf.arg(
        metavar=metavar, help_behavior_hint=lambda text: "" if text in ("", "None") else f"(default: {text})"
    )


@dataclass(frozen=True)
class Options:
    """Estimate the value of a target policy from a log of a behavior policy."""

    log: Annotated[tyro.conf.Positional[Path], _configure_flag("LOG")]
    """A CSV, TSV, JSON Lines, Parquet or Excel file, a directory of partitions, or a Minari dataset."""
    target: Annotated[tuple[str, ...], _configure_flag("POLICY ...")] = ()
    """Names of the log's policies (by default all), module:name or file.py:name. Several are compared."""
    gamma: Annotated[float, _configure_flag("G")] = 1.0
    """The discount factor."""
    horizon: Annotated[int | Literal["inf"] | None, _configure_flag("H")] = None
    """The number of steps to evaluate, or inf for a continuing task with a discount. By default the log's
    horizon or time limit, or whole episodes."""
    average_reward: bool = False
    """Estimate the long-run reward per step of a continuing task."""
    estimators: Annotated[tuple[str, ...], _configure_flag("NAME ...")] = ()
    """Names such as auto, snsis, dr, emp or reg:0, or module:name. By default, those that suit the log."""
    q_model: Annotated[tuple[str, ...], _configure_flag("NAME ...")] = ()
    """none, tabular, linear, neural, dynamics, module:name and more. By default the log's q, or auto."""
    ratio: Annotated[str | None, _configure_flag("NAME")] = None
    """The marginal ratios for mis and drl: tabular, linear, dualdice, bestdice, mwl or module:name."""
    columns: Annotated[tuple[str, ...], _configure_flag("FIELD=COLUMN ...")] = ()
    """Map fields to columns, as in episode=patient observation=age,sex 'target_prob=new_*' step=none."""
    observation_kind: Annotated[tuple[str, ...], _configure_flag("KIND | NAME=KIND ...")] = ()
    """numeric or categorical, for all observation columns or by column name. By default it is inferred."""
    action_labels: Annotated[tuple[str, ...], _configure_flag("LABEL ...")] = ()
    """The actions, in the order of list-valued columns and of a policy function's output."""
    action_bounds: Annotated[tuple[float, float] | None, _configure_flag("LOW HIGH")] = None
    """The range to which the environment clips continuous actions."""
    estimate_propensities: bool = False
    """Estimate the behavior policy's action probabilities if they were not logged."""
    propensity_model: Annotated[str | None, _configure_flag("MODULE:NAME")] = None
    """A scikit-learn style classifier with which to estimate them, in place of any logged ones."""
    assume_ended: bool = False
    """Treat episodes that were truncated before the horizon as terminated."""
    assume_markov: bool = False
    """Assume that the logged state is Markov, which permits the narrower model-based interval."""
    value_range: Annotated[tuple[float, float] | None, _configure_flag("LOW HIGH")] = None
    """Known bounds on the return. Intervals stay within them."""
    censoring: Annotated[Literal["estimate"] | None, _configure_flag("estimate")] = None
    """Apply inverse probability of censoring weights for dropout and missing outcomes."""
    lower_is_better: Annotated[tuple[str, ...] | None, _configure_flag("[COLUMN ...]")] = None
    """The rewards that are costs. Without names, the log's reward."""
    by: Annotated[str | None, _configure_flag("COLUMN")] = None
    """Also evaluate every segment defined by this column."""
    rewards: Annotated[tuple[str, ...], _configure_flag("COLUMN ...")] = ()
    """Also evaluate these additional outcomes."""
    worst: Annotated[float | None, _configure_flag("FRACTION")] = None
    """Also estimate the return distribution and its CVaR at this level, such as 0.1."""
    bounds: bool = False
    """Also compute finite-sample confidence bounds. Requires --value-range."""
    max_weight: Annotated[float | None, _configure_flag("W")] = None
    """The maximum possible importance weight, which narrows the finite-sample bounds."""
    odds: Annotated[float | None, _configure_flag("FACTOR")] = None
    """Also bound the value under unobserved confounding up to this odds ratio."""
    power: Annotated[float | None, _configure_flag("P")] = None
    """Also estimate the sample size that detects the gain with this power, such as 0.8."""
    gain: Annotated[float | None, _configure_flag("G")] = None
    """The effect size for --power. By default the estimated gain."""
    cluster: Annotated[str | None, _configure_flag("COLUMN")] = None
    """A column, such as a patient's id, that groups episodes which are not independent. By default repeated
    units are detected; "off" treats the episodes as independent."""
    level: Annotated[float, _configure_flag("P")] = 0.95
    """The confidence level of the intervals."""
    bootstrap: Annotated[int, _configure_flag("N")] = 0
    """The number of resamples for bootstrap intervals. 0 gives jackknife intervals."""
    seed: Annotated[int, _configure_flag("S")] = 0
    """The random seed for the folds, the models and the bootstrap."""
    encoding: Annotated[str, _configure_flag("NAME")] = "utf-8-sig"
    """The encoding of a text file."""
    sheet: Annotated[str | None, _configure_flag("NAME")] = None
    """The worksheet to read, if a workbook has several."""
    infos: Annotated[Literal["step", "observation"] | None, _configure_flag("step|observation")] = None
    """Whether a Minari episode's T + 1 infos align with steps or observations, if ambiguous."""
    plan: bool = False
    """Also print the decisions that the evaluation made, with their reasons. JSON always includes them."""
    json: bool = False
    """Print JSON instead of the table."""
    report: Annotated[Path | None, _configure_flag("FILE.html")] = None
    """Also write the report as a self-contained HTML file."""


# Library keywords that have a flag of the same name, as a regular expression.
_KEYWORDS = "|".join({field.name for field in fields(Options)} - _COMMAND_OPTIONS)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command and return its exit code: 0 for success, 2 for invalid input, 1 for other failures."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(f"ope-harness {version('ope-harness')}")
        return 0
    if arguments[:1] != ["evaluate"]:
        is_help = arguments in (["-h"], ["--help"])
        print(USAGE, file=sys.stdout if is_help else sys.stderr)
        return 0 if is_help else 2
    config = [tyro.conf.FlagCreatePairsOff]
    options = tyro.cli(Options, prog="ope evaluate", args=arguments[1:], config=config)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_message(f"warning: {message}")
            _run_command(options)
    except BrokenPipeError:
        return 1
    except KeyboardInterrupt:
        return 130
    except (ope.InputError, OSError) as error:
        _print_message(f"error: {error}")
        return 2 if isinstance(error, ope.InputError) else 1
    except Exception as error:  # Most likely in a user-defined policy or estimator.
        if os.environ.get("OPE_DEBUG"):
            raise
        _print_message(f"error: {type(error).__name__}: {error} (set OPE_DEBUG=1 for the traceback)")
        return 1
    return 0


def _run_command(options: Options) -> None:
    if options.report is not None:
        _validate_report_path(options.report, options.log)
    with redirect_stdout(sys.stderr):  # Output from user code must not corrupt the JSON.
        subject = _evaluate_targets(options, _read_log(options))
    for result in subject.results.values() if isinstance(subject, ope.Comparison) else [subject]:
        result.notes[:] = map(_translate_keywords, result.notes)
    try:
        print_output(format_json(subject) if options.json else report.text(subject, plan=options.plan))
    finally:  # Write the report even if printing fails.
        if options.report is not None:
            with open_atomic(options.report) as file:
                file.write(report.document(subject, options.log.name).encode(errors="replace"))
            _print_message(f"wrote {options.report}")


def _read_log(options: Options) -> ope.Trajectories:
    settings, kinds = {name: getattr(options, name) for name in _READ_OPTIONS}, options.observation_kind
    settings["estimate_propensities"] |= options.propensity_model is not None  # The file may have none.
    settings["action_labels"] = list(map(_parse_label, options.action_labels)) or None
    if len(kinds) == 1 and "=" not in kinds[0]:
        settings["observation_kind"] = kinds[0]
    else:
        settings["observation_kind"] = _parse_pairs("--observation-kind", kinds, "NAME=KIND") or None
    if options.log.is_file() and (size := options.log.stat().st_size) > _LARGE_FILE_BYTES:
        _print_message(f"reading {size / 1e6:,.0f} MB")
    return ope.read_log(options.log, _parse_columns(options), seed=options.seed, **settings)


def _evaluate_targets(options: Options, log: ope.Trajectories) -> ope.Result | ope.Comparison:
    targets = {name: _load_target(name, log) for name in options.target or log.target_names}
    if not targets:
        hint = "pass --columns 'target_prob=PREFIX*' or target_action=ACTION, or --target module:name"
        raise ope.InputError(f"{options.log}: has no target_prob_<action> or target_prob column; {hint}")
    settings = {name: vars(options)[name] for name in vars(options).keys() - _COMMAND_OPTIONS - _READ_OPTIONS}
    settings["estimators"], models = options.estimators or None, settings.pop("q_model")
    settings["q"] = {name: name for name in models} if len(models) > 1 else next(iter(models), None)
    settings["horizon"] = math.inf if options.horizon == "inf" else options.horizon
    settings["by"] = options.by and find_column("by", options.by, log.extra)
    is_disabled = options.cluster == _NO_CLUSTER
    settings["cluster"] = (
        not is_disabled and options.cluster and find_column("cluster", options.cluster, log.extra)
    )
    settings["rewards"] = [find_column("reward", name, log.extra) for name in options.rewards]
    rewards, costs = [log.reward_name or "reward", *settings["rewards"]], options.lower_is_better
    cost_columns = [name if name == "reward" else find_column("cost", name, rewards) for name in costs or ()]
    settings["lower_is_better"] = cost_columns or costs is not None
    if len(log) > _LARGE_LOG_STEPS:
        _print_message(f"evaluating {len(log):,} steps")
    if len(targets) > 1:
        return ope.compare(log, targets, **settings)
    ((name, target),) = targets.items()
    return ope.evaluate(log, target, **settings).with_target_name("" if name == "target" else name)


def _validate_report_path(path: Path, log: Path) -> None:
    """Reject an unusable `--report` path before the evaluation starts."""
    if path.exists() and log.exists() and path.samefile(log):
        raise ope.InputError(f"--report {path} is the log itself; choose another name, such as report.html")
    if path.suffix.lower() not in (".html", ".htm"):  # This also prevents overwriting a data file.
        raise ope.InputError(f"--report {path} must end in .html")
    if path.is_dir() or not path.parent.is_dir():
        raise ope.InputError(f"--report {path} must name a file in an existing directory")


def _parse_columns(options: Options) -> dict[str, Any]:
    """Build `read_log`'s `columns` from `--columns` and from the other flags that name a column."""
    columns: dict[str, Any] = {}
    for field, value in _parse_pairs("--columns", options.columns, "FIELD=COLUMN").items():
        accepts_list = field in _MULTI_COLUMN_FIELDS or field.endswith(("_prob", "_action"))
        if accepts_list and "," in value and not value.startswith("["):
            columns[field] = [name.strip() for name in value.split(",")]
        else:
            columns[field] = None if value.lower() in ("", "none") else value
    cluster = None if options.cluster == _NO_CLUSTER else options.cluster
    if required := [name for name in (cluster, options.by, *options.rewards) if name is not None]:
        declared = columns.get("extra") or []
        columns["extra"] = [*([declared] if isinstance(declared, str) else declared), *required]
    return columns


def _parse_pairs(flag: str, pairs: Sequence[str], syntax: str) -> dict[str, str]:
    values: dict[str, str] = {}
    for pair in pairs:
        key, separator, value = pair.partition("=")
        if not separator or key in values:
            raise ope.InputError(f"{flag} takes {syntax} pairs with distinct keys, got {pair!r}")
        values[key] = value
    return values


def _parse_label(text: str) -> Any:
    return json.loads(text) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?", text, re.ASCII) else text


def _load_target(name: str, log: ope.Trajectories) -> Any:
    if name in log.target_names:
        return name
    if re.search(r"\.(pkl|pickle|joblib|pt)(:|$)", name, re.IGNORECASE):
        hint = "load it in a Python file and pass file.py:name"
        raise ope.InputError(f"--target {name}: pickles are never opened, since they can run code; {hint}")
    if ":" not in name:
        known = ", ".join(log.target_names) or "none"
        raise ope.InputError(f"--target {name}: not module:name, nor one of the log's policies ({known})")
    return plugins.load_instance(name)


def _translate_keywords(message: str) -> str:
    """Replace the Python keyword arguments in a library message with the equivalent flags."""

    def format_columns(match: re.Match[str]) -> str:
        names = ",".join(re.findall(r'"(.*?)"', match[2])) or "none"
        return f"--columns {shlex.quote(f'{match[1]}={names}')}"

    def format_flag(match: re.Match[str]) -> str:
        flag = "--q-model" if match[1] == "q" else f"--{match[1].replace('_', '-')}"
        return " ".join([flag, *re.findall(r"""[^][,'"\s]+""", match[2] or "")])

    message = re.sub(r'columns=\{"(.+?)": (".*?"|\[.*?\]|None)\}', format_columns, message)
    message = message.replace("horizon=math.inf", "--horizon inf").replace(
        "cluster=False", f"--cluster {_NO_CLUSTER}"
    )
    argument = rf'(?<![\w-])({_KEYWORDS}|q)=(?:True|(\d+|"[^"]*"|\[[^]]*\])|(?![\w\']))'
    message = re.sub(argument, format_flag, message).replace(", observation_kind:", ", --observation-kind:")
    return re.sub(rf"(?<=^error: )({_KEYWORDS})()(?=:)", format_flag, message)


def _print_message(message: str) -> None:
    print(f"ope: {escape_controls(_translate_keywords(message))}", file=sys.stderr)
