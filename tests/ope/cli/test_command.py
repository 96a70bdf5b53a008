"""`ope evaluate`, as a user runs it."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ope
from ope.cli.command import main

EXAMPLE = Path(__file__).parents[3] / "examples/frozenlake.csv"
TRUE_VALUE = 0.5354
FAST_FLAGS = "--q-model none --estimators snsis"

POLICIES = """
import numpy as np
from sklearn.dummy import DummyClassifier

print("loading")

def uniform(states):
    return np.full((len(states), 4), 0.25)

def broken(states):
    raise RuntimeError("no weights")

classifier = DummyClassifier().fit([[0]] * 4, ["up", "left", "down", "right"])
"""


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    shutil.copy(EXAMPLE, tmp_path / "log.csv")
    (tmp_path / "policies.py").write_text(POLICIES)
    monkeypatch.chdir(tmp_path)

    def run_command(command_line):
        try:
            status = main(["evaluate", *shlex.split(command_line)])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run_command


@pytest.fixture
def run_json(run_command):
    def run_json(command_line):
        status, stdout, stderr = run_command(f"{command_line} --json")
        assert status == 0, stderr
        return json.loads(stdout, parse_constant=pytest.fail)

    return run_json


@pytest.fixture
def frame():
    return pd.read_csv(EXAMPLE)


def test_the_example_is_evaluated_accurately_without_heavy_imports():
    # A slow processor would exceed the time budget of interpreted loops, after which Numba loads by design.
    script = "import ope._base.compiled; ope._base.compiled._IMPORT_SECONDS = float('inf'); "
    script += "import sys, ope.cli.command as c; c.main(sys.argv[1:]); print(*sys.modules, file=sys.stderr)"
    process = subprocess.run(
        [sys.executable, "-c", script, "evaluate", EXAMPLE, "--json"],
        capture_output=True,
        text=True,
        check=True,
    )
    output = json.loads(process.stdout)
    assert (output["format_version"], output["n_episodes"], output["horizon"]) == (1, 1200, 20)
    for estimate in output["estimates"].values():
        assert estimate["status"] == "ok"
        assert abs(estimate["value"] - TRUE_VALUE) < 3 * estimate["stderr"]
    assert not {"pandas", "sklearn", "jax", "numba", "matplotlib", "gymnasium", "scipy.stats"} & set(
        process.stderr.split()
    )


def test_flags_reach_the_library(run_json, frame):
    frame.assign(Ward=frame["episode"] // 3).to_csv("log.csv", index=False)
    flags = "--gamma 0.9 --horizon 12 --level 0.8 --seed 3 --bootstrap 30 --cluster ward --value-range -1 1"
    output = run_json(f"log.csv {flags} {FAST_FLAGS}")
    options = {"gamma": 0.9, "horizon": 12, "level": 0.8, "seed": 3, "bootstrap": 30, "cluster": "Ward"}
    expected = ope.evaluate(ope.read_log("log.csv"), q="none", estimators=["snsis"], **options)["snsis"]
    assert output["estimates"]["snsis"]["interval"] == [expected.interval.low, expected.interval.high]
    assert (output["n_clusters"], output["diagnostics"]["value_range"]) == (400, [-1, 1])


def test_custom_column_names(run_json, frame):
    expected = run_json(f"log.csv {FAST_FLAGS}")["estimates"]
    frame.columns = frame.columns.str.replace("target_prob_", "new ")
    frame.rename(columns={"episode": "Case", "reward": "won"}).to_csv("custom.csv", index=False)
    assert (
        run_json(f"custom.csv --columns episode=Case reward=won 'target_prob=new *' {FAST_FLAGS}")[
            "estimates"
        ]
        == expected
    )


def test_undefined_numbers_are_null(run_json):
    Path("one.csv").write_text("action,reward,behavior_prob,target_prob\n0,1,0.5,0.1\n")
    estimate = run_json("one.csv --estimators sis")["estimates"]["sis"]
    assert (estimate["value"], estimate["stderr"], estimate["interval"]) == (0.2, None, [None, None])


def test_policies_from_user_code_are_compared(run_json):
    output = run_json(f"log.csv --target target policies.py:uniform policies.py:classifier {FAST_FLAGS}")
    values = {name: result["estimates"]["snsis"]["value"] for name, result in output["results"].items()}
    assert output["ranking"][:2] == ["target", "logged"]
    assert values["policies.py:uniform"] == pytest.approx(values["policies.py:classifier"])
    assert len(output["differences"]) == 6


def test_a_bandit_log_with_contexts_and_repeated_users(run_json):
    rng = np.random.default_rng(0)
    action, site = rng.integers(2, size=600), rng.choice(["web", "app"], 600)
    table = {"patient": np.arange(600) // 2, "site": site, "age": rng.integers(2, size=600), "action": action}
    pd.DataFrame(table | {"reward": action, "target_action": 1}).to_csv("bandit.csv", index=False)
    flags = "--cluster patient --columns observation=site,age --estimate-propensities"
    output = run_json(f"bandit.csv {flags} {FAST_FLAGS}")
    assert output["estimates"]["snsis"]["value"] == pytest.approx(1)
    assert (output["propensities_estimated"], output["n_clusters"]) == (True, 300)


def test_hints_name_flags_that_work(run_command, frame):
    frame.drop(columns="behavior_prob").to_csv("no_propensity.csv", index=False)
    frame.rename(columns={"episode": "my session"}).drop(columns="step").to_csv("named.csv", index=False)
    frame.drop(index=frame.index[frame["episode"] == 0][-1]).to_csv("truncated.csv", index=False)
    hints = {
        "no_propensity.csv": "--columns behavior_prob=none",
        "named.csv": "--columns 'episode=my session'",
        "truncated.csv": "--assume-ended",
    }
    for name, hint in hints.items():
        status, _, stderr = run_command(name)
        assert (status, hint in stderr, "=True" in stderr or "columns=" in stderr) == (2, True, False), stderr
        assert run_command(f"{name} {hint} {FAST_FLAGS}")[0] == 0


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("absent.csv", "No such file"),
        (".", "error: ."),
        ("log.csv --gamma 2", "--gamma: "),
        ("log.csv --gamma much", "--gamma"),
        ("log.csv --horizon 0", "--horizon"),
        ("log.csv --level 95", "--level"),
        ("log.csv --seed -1", "--seed"),
        ("log.csv --estimators best", "unknown estimator"),
        ("log.csv --q-model best", "unknown Q-model"),
        ("log.csv --columns episode", "FIELD=COLUMN"),
        ("log.csv --columns target_prob=none", "has no target_prob"),
        ("log.csv --observation-kind ordinal", "--observation-kind"),
        ("log.csv --observation-kind numeric categorical", "NAME=KIND"),
        ("log.csv --cluster ward", "no column 'ward'"),
        ("log.csv --target bold", "nor one of the log's policies"),
        ("log.csv --target model.pkl", "pickles are never opened"),
        ("log.csv --target absent:policy", "cannot import"),
        ("log.csv --target policies.py:broken", "RuntimeError: no weights"),
        ("log.csv --report log.csv", "is the log itself"),
        ("log.csv --report policies.py", "must end in .html"),
        ("log.csv --report absent/report.html", "existing directory"),
    ],
)
def test_invalid_input_prints_an_error(command_line, message, run_command):
    status, stdout, stderr = run_command(command_line)
    assert (status != 0, stdout, message in stderr) == (True, "", True), stderr
    assert Path("log.csv").read_bytes() == EXAMPLE.read_bytes()


def test_a_report_never_replaces_the_log_through_a_link(run_command):
    Path("report.html").symlink_to("log.csv")
    assert run_command("log.csv --report report.html")[0] == 2
    assert Path("log.csv").read_bytes() == EXAMPLE.read_bytes()


def test_the_table_is_what_print_shows(run_command):
    status, stdout, _ = run_command(f"log.csv {FAST_FLAGS} --report report.html")
    assert (status, stdout) == (0, f"{ope.evaluate(ope.read_log(EXAMPLE), q='none', estimators=['snsis'])}\n")
    assert Path("report.html").read_text(encoding="utf-8").startswith("<!DOCTYPE html>")


def test_the_plan_is_printed_under_the_table(run_command, run_json):
    table, with_plan = (run_command(f"log.csv {FAST_FLAGS} {flag}")[1] for flag in ("", "--plan"))
    plan = " ".join(with_plan.removeprefix(table).split())
    assert with_plan.startswith(table) and plan.startswith("Plan for the target policy")
    for decision in run_json(f"log.csv {FAST_FLAGS} --plan")["plan"]["decisions"]:
        assert "{topic}: {choice} ({reason})".format(**decision) in plan
    comparison = run_command(f"log.csv --target target policies.py:uniform {FAST_FLAGS} --plan")[1]
    assert comparison.count("Plan for ") == 2


def test_estimators_accept_names_from_the_literature(run_json):
    estimates = run_json("log.csv --q-model none --estimators pdis sis")["estimates"]
    assert estimates["pdis"]["value"] == estimates["sis"]["value"]


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("numeric", "numeric"), ("categorical", "categorical"), ("age=numeric", {"age": "numeric"})],
)
def test_observation_kind_reaches_the_library(run_json, flag, expected):
    rng = np.random.default_rng(0)
    table = {name: rng.integers(2, size=200) for name in ("age", "site", "action", "reward")}
    pd.DataFrame(table | {"behavior_prob": 0.5, "target_action": 1}).to_csv("bandit.csv", index=False)
    output = run_json(f"bandit.csv --columns observation=age,site --observation-kind {flag} {FAST_FLAGS}")
    log = ope.read_log("bandit.csv", {"observation": ["age", "site"]}, observation_kind=expected)
    assert output["plan"] == ope.evaluate(log, q="none", estimators=["snsis"]).plan.to_dict()


def test_help(run_command, capsys):
    assert "--estimate-propensities" in run_command("--help")[1]
    assert (main([]), main(["--help"]), main(["--version"])) == (2, 0, 0)


def test_assume_markov_is_recorded_and_narrows_the_interval(run_command):
    wide, narrow = (
        json.loads(run_command(f"log.csv --estimators auto --json {flag}")[1])
        for flag in ("", "--assume-markov")
    )
    assert (wide["assume_markov"], narrow["assume_markov"], wide["scope"]) == (False, True, "time limit")
    (low, high), (wide_low, wide_high) = (
        output["estimates"]["auto"]["interval"] for output in (narrow, wide)
    )
    assert wide_low < low < TRUE_VALUE < high < wide_high
