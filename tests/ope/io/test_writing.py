"""Saved logs round-trip, and the stored files of every format version open."""

import csv
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

import ope
from ope.data.columns import ColumnTable

FILE_NAMES = ["log.parquet", "log.csv", "log.tsv.gz"]
ARRAYS = "episode step action reward behavior_prob behavior_distribution observation next_observation"
ARRAYS += (
    " terminated truncated q weight action_mask behavior_log_prob coded_observation coded_next_observation"
)


def build_rich_log():
    """The log in the stored files of version 1."""
    return ope.Trajectories(
        episode=["007", "7", "007"],
        step=[1, 0, 0],
        action=["None", "=1+1", "low"],
        action_labels=["low", "None", "=1+1", "unused"],
        reward=[0.1 + 0.2, -1e-300, 1 / 3],
        behavior_prob=np.full((3, 4), 0.25),
        observation=np.arange(12, dtype=np.float32).reshape(3, 2, 2) / 7,
        next_observation=np.ones((3, 2, 2), dtype=np.float32),
        terminated=[False, True, False],
        truncated=[True, False, False],
        horizon=2,
        targets={"target": np.eye(4)[:3], "a b_prob": [0.5, 0.25, 1.0]},
        q=np.arange(12.0).reshape(3, 4),
        extra={"reward": [2**63 - 1, 0, -1], "@note": np.array([" a\n", None, ""], dtype=object)},
        propensities_estimated=True,
    )


def assert_logs_equal(log, other):
    def assert_arrays_equal(a, b):
        assert (a is None) == (b is None)
        if a is not None:
            assert (a.dtype, a.shape) == (b.dtype, b.shape) or a.dtype.kind == b.dtype.kind == "U"
            np.testing.assert_array_equal(a, b)

    for name in ARRAYS.split():
        assert_arrays_equal(getattr(log, name), getattr(other, name))
    for name in ("targets", "extra"):
        assert list(getattr(log, name)) == list(getattr(other, name))
        for key, array in getattr(log, name).items():
            assert type(array) is type(getattr(other, name)[key])
            assert_arrays_equal(np.asarray(array), np.asarray(getattr(other, name)[key]))
    for name in (
        "horizon",
        "action_labels",
        "propensities_estimated",
        "continuous",
        "observation_kind",
        "schema",
    ):
        assert repr(getattr(log, name)) == repr(getattr(other, name))


def build_bandit(**overrides):
    return ope.Trajectories(**{"action": [0, 1], "reward": [1, 2], "behavior_prob": [0.5, 0.5]} | overrides)


def build_typed_log(**overrides):
    """The log in the stored files of version 4."""
    observation = pd.DataFrame({"site": ["007", "=1", "007"], "age": [30.5, 41, 52], "grade": [1, 2, 1]})
    arguments = {
        "episode": [0, 0, 1],
        "action": ["a", "b", "c"],
        "action_labels": ["a", "b", "c"],
        "reward": [1, 2, 3],
        "observation": observation,
        "next_observation": observation.iloc[[1, 0, 2]].assign(site=["=1", "NA", "é"]).reset_index(drop=True),
        "observation_kind": {"grade": "categorical"},
        "action_mask": [[True, True, False], [False, True, True], [True, True, True]],
        "behavior_log_prob": [-800, -0.5, 0],
        "targets": {"target": scipy.sparse.csr_array([[0, 1, 0], [0, 0.25, 0.75], [1, 0, 0]])},
    }
    return ope.Trajectories(**arguments | overrides)


LOGS = {
    "typed": build_typed_log,
    "log distribution": lambda: build_typed_log(
        behavior_log_prob=[[-800, 0, -np.inf]] * 2 + [np.log([0.33] * 3)]
    ),
    "declared kind": lambda: build_bandit(observation=[3, 4], observation_kind="numeric"),
    "only text columns": lambda: build_bandit(
        observation=ColumnTable(a=np.array(["x", ""]), b=np.array(["1", "2"]))
    ),
    "text beside pixels": lambda: build_bandit(
        observation=ColumnTable(image=np.ones((2, 300), np.uint8), mission=np.array(["go", "stop"]))
    ),
    "wide sparse target": lambda: build_bandit(
        targets={"x": scipy.sparse.csr_array(np.full((2, 256), 1 / 256))}
    ),
    "rich": build_rich_log,
    "bare": build_bandit,
    "images": lambda: build_bandit(observation=np.arange(600).astype(np.uint8).reshape(2, 10, 10, 3)),
    "narrow": lambda: build_bandit(observation=np.float16([[0.1], [2]]), action=[[0.5], [1.0]]),
    "text states": lambda: build_bandit(
        observation=np.array([["a", "1"], ["NA", "'b"]]), action=[True, False]
    ),
    "number labels": lambda: build_bandit(action=[2.5, 1.0], action_labels=[2.5, 1], q=np.eye(2)),
    "unlabelled text": lambda: build_bandit(action=["1", "01"], targets={"x": [0.1, 0.2]}),
    "extras": lambda: build_bandit(
        extra={
            "episode": np.array([2**64 - 1, 0], dtype=np.uint64),
            "day": np.array(["2024-01-31", "NaT"], dtype="datetime64[D]"),
            "at": np.array([1, 2], dtype="datetime64[ns]"),
            "wait": np.array([5, "NaT"], dtype="timedelta64[s]"),
            "obs": np.array([[np.nan, np.inf], [-0.0, 1]]),
            "things": np.array([{"a": [1]}, None], dtype=object),
            "ope_format": ["x", "y"],
            " ": [True, False],
        }
    ),
}


@pytest.mark.parametrize("name", FILE_NAMES)
@pytest.mark.parametrize("kind", LOGS)
def test_round_trip(kind, name, tmp_path):
    LOGS[kind]().write(tmp_path / name)
    assert_logs_equal(LOGS[kind](), ope.read_log(tmp_path / name))


@given(
    st.lists(st.text(max_size=4), min_size=2, max_size=2, unique_by=str.rstrip),
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=2, max_size=2),
    st.sampled_from(FILE_NAMES),
)
def test_any_text_and_any_float_round_trip(tmp_path_factory, words, floats, name):
    text = np.array(words, dtype=object)
    log = build_bandit(
        episode=text, action=text, action_labels=words, reward=floats, q=np.eye(2), extra={words[0]: text}
    )
    path = tmp_path_factory.mktemp("any") / name
    log.write(path)
    assert_logs_equal(log, ope.read_log(path))


@pytest.mark.parametrize("name", ["version1.csv", "version1.parquet"])
def test_version_1_still_opens(name):
    assert_logs_equal(build_rich_log(), ope.read_log(Path(__file__).parent / "stored" / name))


def build_offline_log():
    return ope.Trajectories(
        episode=[0, 0, 1],
        observation=[[0.5, 1], [2, 3], [4, 5]],
        action=[[3, 0], [7, 2], [12, 1]],
        action_bounds=([0, -np.inf], 10),
        reward=[0, 1, 2],
    )


@pytest.mark.parametrize("name", ["version2.csv", "version2.parquet"])
def test_version_2_keeps_bounds_and_the_lack_of_propensities(name, tmp_path):
    build_offline_log().write(tmp_path / name)
    for directory in (tmp_path, Path(__file__).parent / "stored"):
        log = ope.read_log(directory / name)
        assert (
            log.behavior_prob is None and log.continuous and (log.action == build_offline_log().action).all()
        )
        assert np.array_equal(log.action_bounds, [[0, -np.inf], [10, 10]])


def build_subsampled_log():
    return ope.Trajectories(
        action=[0, 1, 1],
        reward=[2.5, np.nan, 0],
        behavior_prob=[0.5] * 3,
        weight=[1, 9, 0.5],
        reward_name="spend",
    )


@pytest.mark.parametrize("name", ["version3.csv", "version3.parquet"])
def test_version_3_keeps_weights_missing_outcomes_and_the_rewards_name(name, tmp_path):
    build_subsampled_log().write(tmp_path / name)
    for directory in (tmp_path, Path(__file__).parent / "stored"):
        assert_logs_equal(build_subsampled_log(), log := ope.read_log(directory / name))
        assert (log.weight.tolist(), log.reward_name) == ([1, 9, 0.5], "spend")


@pytest.mark.parametrize("name", ["version4.csv", "version4.parquet"])
def test_version_4_keeps_typed_columns_masks_logarithms_and_sparse_targets(name):
    assert_logs_equal(build_typed_log(), log := ope.read_log(Path(__file__).parent / "stored" / name))
    assert (log.behavior_log_prob[0], log.schema.names) == (-800, ("site", "age", "grade"))


def test_text_columns_are_saved_as_text(tmp_path):
    build_typed_log().write(path := tmp_path / "log.parquet")
    assert pd.read_parquet(path).filter(regex="^obs").iloc[0].tolist() == ["007", 30.5, 1]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_reordered_labels_permute_masks_and_sparse_targets(name, tmp_path):
    (saved := build_typed_log()).write(path := tmp_path / name)
    log = ope.read_log(path, action_labels=["b", "c", "a"])
    assert log.action_mask.tolist() == saved.action_mask[:, [1, 2, 0]].tolist()
    assert np.array_equal(log.targets["target"], np.asarray(saved.targets["target"])[:, [1, 2, 0]])
    with pytest.raises(ope.InputError) as raised:
        ope.read_log(path, action_labels=["a", "b", "c", "d"])
    assert raised.value.field == "action_labels"


def test_arguments_override_the_saved_kind_and_logarithms(tmp_path):
    build_typed_log().write(path := tmp_path / "log.csv")
    log = ope.read_log(path, {"behavior_prob": 0.5}, observation_kind="categorical")
    assert (log.behavior_prob.tolist(), log.behavior_log_prob) == ([0.5] * 3, None)
    assert log.observation_kind == "categorical"
    log = ope.read_log(path, {"behavior_prob": None, "observation": None})
    assert (log.behavior_prob, log.observation_kind, log.has_observations) == (None, None, False)


@pytest.mark.parametrize("index", [3, -1, 0.5])
def test_sparse_action_index_out_of_range_is_rejected(index, tmp_path):
    build_typed_log().write(path := tmp_path / "log.csv")
    pd.read_csv(path, dtype=str).assign(sparse_target_index_0=[1, index, 0]).to_csv(path, index=False)
    with pytest.raises(ope.InputError) as raised:
        ope.read_log(path)
    assert (raised.value.field, raised.value.row) == ("sparse_target_index_0", 1)


def test_empty_action_in_a_saved_log_is_rejected(tmp_path):
    build_typed_log().write(path := tmp_path / "log.csv")
    pd.read_csv(path, dtype=str).assign(action=["a", None, "c"]).to_csv(path, index=False)
    with pytest.raises(ope.InputError) as raised:
        ope.read_log(path)
    assert (raised.value.field, raised.value.row) == ("action", 1)


def test_manifest_that_is_too_long_for_a_csv_cell_is_rejected(tmp_path):
    labels = [f"{index:040}" for index in range(5000)]
    log = build_bandit(action=labels[:2], action_labels=labels)
    with pytest.raises(ope.InputError, match="use Parquet"):
        log.write(tmp_path / "log.csv")
    log.write(tmp_path / "log.parquet")
    assert_logs_equal(log, ope.read_log(tmp_path / "log.parquet"))


def test_newer_version_is_rejected(tmp_path):
    build_bandit().write(path := tmp_path / "log.csv")
    path.write_text(path.read_text().replace('""version"":5', '""version"":6'))
    build_bandit().write(other := tmp_path / "log.parquet")
    table = pyarrow.parquet.read_table(other).replace_schema_metadata({"ope_format": '{"version": 6}'})
    pyarrow.parquet.write_table(table, other)
    for newer_path in (path, other):
        with pytest.raises(ope.InputError, match=r"version 6.*upgrade"):
            ope.read_log(newer_path)


def test_text_stays_text_in_a_spreadsheet_and_in_pandas(tmp_path):
    build_rich_log().write(path := tmp_path / "log.csv")
    with path.open(newline="") as file:
        assert not [cell for row in csv.reader(file) for cell in row if cell.startswith(("=", "@", "+"))]
    frame = pd.read_csv(path)
    assert (frame["episode"].nunique(), frame["action"].isna().sum()) == (2, 0)
    assert frame["reward"].tolist() == pytest.approx(build_rich_log().reward)


def test_a_written_file_may_be_edited(tmp_path, estimate_sis):
    build_bandit(horizon=3, extra={"site": ["01", "1"], "gone": [1, 2]}).write(path := tmp_path / "log.csv")
    frame = pd.read_csv(path).assign(target_prob_1=0.75, target_prob_0=0.25).drop(columns="gone")
    frame[::-1].to_csv(path, index=False)
    log = ope.read_log(path, {"observation": "site"})
    assert (estimate_sis(log), log.horizon, log.observation.tolist()) == (pytest.approx(1.75), 3, ["1", "01"])


def test_reordered_labels_permute_the_columns(tmp_path):
    build_bandit(action=["a", "b"], action_labels=["a", "b"], q=[[1, 2], [3, 4]]).write(tmp_path / "log.csv")
    assert ope.read_log(tmp_path / "log.csv", action_labels=["b", "a"]).q.tolist() == [[2, 1], [4, 3]]


@pytest.mark.parametrize("name", FILE_NAMES)
def test_a_failed_write_leaves_the_old_file(name, tmp_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    build_bandit().write(path := tmp_path / name)
    with pytest.raises(ope.InputError, match="cannot be saved"):
        build_bandit(extra={"odd": np.array([object(), 1])}).write(path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        build_rich_log().write(path)
    assert_logs_equal(build_bandit(), ope.read_log(path))
    assert list(tmp_path.iterdir()) == [path]


def test_unknown_suffix_is_rejected(tmp_path):
    with pytest.raises(ope.InputError, match=r"\.parquet"):
        build_bandit().write(tmp_path / "log.xlsx")
