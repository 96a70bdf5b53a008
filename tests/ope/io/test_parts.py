"""Observations and actions in parts, and images, round-trip through saved logs."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest

import ope
from ope._base.trees import iterate_leaves


def build_parts(shift):
    return {
        "image": np.roll(np.arange(3 * 75).astype(np.uint8).reshape(3, 5, 5, 3), shift, axis=0),
        "direction": np.array([3, 0, 1]) + shift,
        "mission": np.array(["007", "", f"=go {shift}"], dtype=object),
        "goal": {"position": np.float32([[0.1, 2], [3, 4], [5, shift]]), "is_held": np.eye(3, dtype=bool)},
        "pair": (np.array([["a", "NA"]] * 3, dtype=object), {"id": np.array([2**63 - 1, shift, -5])}),
        "depth": np.full((3, 9, 8), shift / 3, dtype=np.float16),
    }


def build_log_in_parts():
    """The log in the stored files of version 5."""
    return ope.Trajectories(
        observation=build_parts(0),
        next_observation=build_parts(1),
        observation_kind={"direction": "categorical"},
        action=[[0, -1], [1, 1], [1, 0]],
        action_ranges=[range(2), range(-1, 2)],
        action_mask=[[1, 0, 1, 1, 0], [1, 1, 0, 0, 1], [0, 1, 1, 1, 1]],
        behavior_log_prob=[-0.5, -1, -2],
        reward=[1, 2, 3],
    )


def describe_leaves(tree):
    return [(path, leaf.dtype, leaf.tolist()) for path, leaf in iterate_leaves(tree)]


def assert_is_log_in_parts(log):
    expected = build_log_in_parts()
    assert describe_leaves(log.observation) == describe_leaves(build_parts(0))
    assert describe_leaves(log.next_observation) == describe_leaves(build_parts(1))
    assert log.has_action_parts and not log.extra
    for name in ("action", "action_ranges", "action_mask", "behavior_log_prob", "observation_kind"):
        np.testing.assert_equal(getattr(log, name), getattr(expected, name))


@pytest.mark.parametrize("name", ["version5.csv", "version5.parquet"])
def test_version_5_keeps_parts(name, tmp_path):
    build_log_in_parts().write(tmp_path / name)
    for directory in (tmp_path, Path(__file__).parent / "stored"):
        assert_is_log_in_parts(ope.read_log(directory / name))


@pytest.mark.parametrize("dtype", [bool, np.uint8, ">f4"])
def test_parquet_stores_an_image_in_one_column(dtype, tmp_path):
    frames = np.random.default_rng(0).integers(2, size=(4, 7, 7, 3)).astype(dtype)[:, ::-1]
    path = tmp_path / "log.parquet"
    ope.Trajectories(observation=frames, action=[0] * 4, reward=[1] * 4).write(path)
    assert pyarrow.parquet.read_schema(path).names == ["action", "reward", "obs"]
    for columns in (None, {"observation": "obs"}):
        observation = ope.read_log(path, columns).observation
        assert observation.dtype.name == frames.dtype.name and np.array_equal(observation, frames)


def test_one_part_can_be_mapped_as_the_observation(tmp_path):
    build_log_in_parts().write(path := tmp_path / "log.parquet")
    log = ope.read_log(path, {"observation": "obs.image", "next_observation": "next_obs.image"})
    assert np.array_equal(log.next_observation, build_parts(1)["image"])


def test_missing_column_of_a_part_is_rejected(tmp_path):
    build_log_in_parts().write(path := tmp_path / "log.csv")
    pd.read_csv(path, dtype=str).drop(columns="obs.direction").to_csv(path, index=False)
    with pytest.raises(ope.InputError, match=r"lacks the column 'obs\.direction'"):
        ope.read_log(path)
