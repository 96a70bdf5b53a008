import csv
from unittest.mock import Mock
from urllib.error import URLError

import numpy as np
import pytest
import sklearn.datasets
from sklearn.utils import Bunch

import ope
from ope.internal import FitCache
from ope.nuisance.rewards import contexts
from runs import bandit
from runs.classification.data import load_dataset
from runs.classification.feedback import ClassificationBandit

FEATURES, LABELS = sklearn.datasets.load_iris(return_X_y=True)
NAMES = np.array(["setosa", "versicolor", "virginica"])[LABELS]


def write_csv(path, header="a,b,c,d,label", labels=NAMES, row="{cells},{label}"):
    lines = [
        row.format(cells=",".join(map(str, cells)), label=label, index=index)
        for index, (cells, label) in enumerate(zip(FEATURES, labels, strict=False))
    ]
    path.write_text("\n".join([header, *lines]) + "\n")
    return str(path)


def read_summary(output_directory):
    with (output_directory / "summary.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.fixture(autouse=True)
def disable_openml(monkeypatch):
    def raise_url_error(**_):
        raise URLError("no route")

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", raise_url_error)


def test_default_run_prints_the_paper_table_for_digits(tmp_path, capsys):
    bandit.main(["--replications", "2", "--jobs", "1", "--out", str(tmp_path)])
    rows = read_summary(tmp_path)
    assert [(row["behavior"], row["estimator"]) for row in rows] == [
        (behavior, name) for behavior in ("0.7", "0.4", "0.0") for name in bandit.ESTIMATORS
    ]
    assert {row["failures"] for row in rows} == {"0"} and {row["episodes"] for row in rows} == {"1258"}
    output_lines = capsys.readouterr().out.split("RMSE x 1000")[1].splitlines()
    assert output_lines[2].split() == ["behavior", *bandit.ESTIMATORS]
    assert float(output_lines[4].split()[-1]) == pytest.approx(1000 * float(rows[8]["rmse"]), rel=0.01)
    assert (tmp_path / "figure.png").stat().st_size and (tmp_path / "figure.pdf").stat().st_size


@pytest.mark.usefixtures("skip_figure")
def test_resuming_with_changed_data_is_rejected(tmp_path, capsys):
    flags = ["--q-model", "logistic", "--behavior", "0.5", "--replications", "2", "--jobs", "1"]
    flags += ["--out", str(tmp_path / "out"), "--data", write_csv(tmp_path / "iris.csv")]
    bandit.main(flags)
    write_csv(tmp_path / "iris.csv", labels=NAMES[::-1])
    with pytest.raises(SystemExit):
        bandit.main(flags)
    assert "--data" in capsys.readouterr().err


def test_logs_follow_the_policy_and_the_ground_truth_is_exact(tmp_path):
    problem, rng = (
        ClassificationBandit.from_dataset(load_dataset(write_csv(tmp_path / "iris.csv")), seed=0),
        np.random.default_rng(0),
    )
    assert len(problem.labels) == 105
    for weight in (0.0, 0.7):
        logs = [problem.sample_log(weight, rng) for _ in range(200)]
        assert np.mean([log.reward for log in logs]) == pytest.approx(problem.compute_value(weight), abs=0.01)
        assert np.mean([1 / log.behavior_prob for log in logs]) == pytest.approx(3, rel=0.03)
    assert problem.compute_value(0.9) == pytest.approx(
        problem.compute_probabilities(0.9)[np.arange(105), problem.labels].mean()
    )


@pytest.mark.parametrize(
    "layout",
    [
        {"header": "Class,a,b,c,d", "row": "{label},{cells}"},
        {"header": "a,b,c,d,species"},
        {"header": "Flowers, measured\n\na,b,c,d,LABEL", "row": "{cells}, {label}\n"},
        {"header": ",a,b,c,d,target", "row": "{index},{cells},{label}", "labels": LABELS + 1},
        {"header": "Id,a,b,c,d,label,", "row": "{index},{cells},{label},"},
    ],
)
def test_common_table_layouts_are_read(tmp_path, layout):
    data = load_dataset(write_csv(tmp_path / "iris.csv", **layout))
    assert (data.features == FEATURES).all() and (data.labels == LABELS).all()


def test_a_single_feature_column_is_read(tmp_path):
    text = load_dataset(write_csv(tmp_path / "text.csv", "kind,label", row="{label},{label}"))
    assert (text.features.sum(axis=1) == 1).all() and text.features.shape == (150, 3)
    numbers = load_dataset(write_csv(tmp_path / "numbers.csv", "size,label", row="{index},{label}"))
    assert numbers.features.tolist() == [[index] for index in range(150)]


def test_replications_share_the_neighbor_search(monkeypatch, tmp_path):
    search = Mock(wraps=contexts._find_neighbors)
    monkeypatch.setattr(contexts, "_find_neighbors", search)
    (experiment,) = bandit.build_experiments(bandit.BanditOptions(data=write_csv(tmp_path / "iris.csv")))
    experiment.prepare()
    values = [experiment.replicate(experiment.cells[0], seed, ["dm"])["dm"].value for seed in range(2)]
    assert np.isfinite(values).all() and search.call_count == 1


def test_text_features_become_indicators(tmp_path):
    data = load_dataset(
        write_csv(tmp_path / "iris.csv", "a,b,c,d,kind,grade", row="{cells},{label},{label}"), "Grade"
    )
    assert (data.features == np.hstack((FEATURES, np.eye(3)[LABELS]))).all()


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"header": "a,b,c,d,e", "labels": LABELS}, "--label"),
        ({"header": "a,b,c,class,label"}, "several label columns"),
        ({"labels": FEATURES[:, 0]}, "measurements"),
        ({"labels": np.arange(150)}, "150 values"),
        ({"labels": ["x"] * 150}, "1 value"),
        ({"labels": NAMES[45:55]}, "too few"),
        ({"labels": [*NAMES[:-1], ""]}, "line 151, column 'label': is empty"),
        ({"labels": [*NAMES[:-1], "Setosa"]}, "letter case"),
    ],
)
def test_invalid_tables_are_rejected(tmp_path, layout, message):
    with pytest.raises(ope.InputError, match=message):
        load_dataset(write_csv(tmp_path / "iris.csv", **layout))


def test_named_datasets_are_fetched_from_openml(monkeypatch):
    requested_ids = []

    def fetch_iris(*, data_id, **_):
        requested_ids.append(data_id)
        return Bunch(data=FEATURES, target=NAMES.astype(object))

    monkeypatch.setattr(sklearn.datasets, "fetch_openml", fetch_iris)
    datasets = [load_dataset(name) for name in ("SatImage", "pageblock", "OPTDIGITS", "pen-digits")]
    assert requested_ids == [182, 30, 28, 32]
    assert datasets[3].title == "PenDigits" and (datasets[3].labels == LABELS).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "SatImage"], "could not be fetched from OpenML"),
        (["--data", "mnist"], "neither a file nor"),
        (["--data", "missing.csv"], "cannot be read"),
        (["--behavior", "greedy"], "not a weight"),
        (["--q-model", "forest"], "unknown Q-model"),
    ],
)
def test_invalid_flags_exit_with_a_message(tmp_path, capsys, flags, message):
    with pytest.raises(SystemExit) as exit_info:
        bandit.main([*flags, "--out", str(tmp_path / "out")])
    assert exit_info.value.code == 2 and message in capsys.readouterr().err


def test_the_reward_model_beats_the_best_published_rmse_on_pendigits(shared):
    problem = ClassificationBandit.from_dataset(
        load_dataset(str(shared / "data" / "pendigits.csv.gz")), seed=1
    )
    rng = np.random.default_rng(0)
    logs, target = [problem.sample_log(0.0, rng) for _ in range(6)], problem.compute_probabilities(0.9)
    cache = FitCache()  # The logs have the same contexts, and therefore the same nearest neighbors.
    results = [ope.evaluate(log, target, estimators=["emp"], _cache=cache) for log in logs]
    errors = [result["emp"].value - problem.compute_value(0.9) for result in results]
    assert np.sqrt(np.mean(np.square(errors))) < 0.7 * 0.0094
