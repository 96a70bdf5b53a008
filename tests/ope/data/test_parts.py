"""`Trajectories` with observations and actions in parts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import ope
from ope._base.batches import call_in_batches
from ope.data.episodes import encode_values
from ope.policies.targets import Target
from ope.task import make_task

RANGES = [range(2), range(1, 4)]


def build_log(observation, row_count=2, **options):
    columns = {"action": np.arange(row_count) % 2, "reward": np.arange(row_count)}
    return ope.Trajectories(observation=observation, **columns | options)


def build_task(log):
    return make_task(log, Target(None, None, "none", None))


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from(["?", "u1", "i2", "i8", "u8", "f2", "f4", "f8"]), min_size=1, max_size=3),
    st.data(),
)
def test_parts_keep_their_values_and_dtypes(dtypes, data):
    shapes = st.sampled_from([(2,), (2, 2), (2, 1, 2, 2)])
    finite = {"allow_nan": False, "allow_infinity": False}
    parts = {
        str(index): data.draw(arrays(dtype, shapes, elements=finite)) for index, dtype in enumerate(dtypes)
    }
    for name, actual in build_log(parts).observation.items():
        np.testing.assert_array_equal(actual, parts[name], strict=True)


@settings(max_examples=25)
@given(arrays(st.sampled_from(["?", "u1", "i1"]), st.tuples(st.integers(1, 6), st.integers(1, 4))))
def test_rows_are_numbered_in_sorted_order(table):
    rows = list(map(tuple, table.tolist()))
    assert encode_values(table).tolist() == [sorted(set(rows)).index(row) for row in rows]


@pytest.mark.parametrize("side", [7, 10])
def test_repeated_frames_are_states_and_are_stored_once(side):
    rng = np.random.default_rng(0)
    frames, index = rng.integers(255, size=(4, side, side, 3), dtype=np.uint8), np.arange(60) % 4
    parts = {"speed": np.full(60, 0.5), "image": frames[index], "mission": np.array(["a", "b"] * 30)}
    log = build_log(parts, 60, next_observation=parts)
    task = build_task(log)
    assert (task.observation_types.kind, task.has_discrete_states, task.states[2]) == ("image", True, 4)
    assert log.coded_observation.shape == (60, 3) and log.schema.frames[1].nbytes == frames.nbytes
    expected = np.column_stack([parts["speed"], frames[index].reshape(60, -1), np.eye(2)[index % 2]])
    assert np.array_equal(task.vectorize(task.observation), expected)
    assert task.vectorize.width == expected.shape[1]
    assert task.vectorize.images == [slice(1, 1 + frames[0].size)]
    assert np.array_equal(log.take(np.array([5, 2])).observation["image"], frames[[1, 2]])


def test_indices_of_distinct_frames_are_neither_states_nor_numbers():
    task = build_task(build_log({"image": np.random.default_rng(0).random((50, 3, 3, 2))}, 50))
    assert not (task.has_discrete_states or task.has_numeric_observations)


def test_small_matrix_is_not_an_image():
    assert build_task(build_log(np.ones((2, 5, 5)))).observation_types.kind == "numeric"


def test_kind_is_declared_by_the_name_of_a_part():
    parts = {"goal": {"cell": [[1, 2], [3, 4]], "color": [0, 1]}, "goals": [1, 2]}
    for name, expected in (("goal", (0, 1, 2)), ("goal.cell", (0, 1)), ("goals", (3,))):
        task = build_task(build_log(parts, observation_kind={name: "categorical"}))
        assert task.observation_types.categorical == expected


def test_tuple_of_rows_is_still_an_array():
    assert build_log((np.array([1, 2]), np.array([3, 4]))).observation.tolist() == [[1, 2], [3, 4]]


def test_batches_of_a_dict_are_copies():
    def overwrite_input(observations):
        observations["a"][0][:] = 0
        return observations["b"]

    parts = {"a": (np.ones((3, 2**21), dtype=bool),), "b": np.arange(3)}
    assert call_in_batches(overwrite_input, parts).tolist() == [0, 1, 2] and parts["a"][0].all()


@pytest.mark.parametrize(
    ("observation", "options", "message"),
    [
        ({"a": [1, 2, 3]}, {}, "observation.a: has 3 rows"),
        ({"a": {"b": [1, np.nan]}}, {}, "observation.a.b, row 1"),
        ({0: [1, 2]}, {}, "must be str"),
        ({}, {}, "no parts"),
        ({"a": [1, 2]}, {"next_observation": {"b": [1, 2]}}, r"has the parts \['b'\]"),
        ({"a": [1, 2]}, {"next_observation": {"a": [1.5, 2]}}, "do not fit"),
        ({"a": [1, 2]}, {"observation_kind": {"b": "numeric"}}, "not among the parts"),
        ({"a": ["x", "y"]}, {"observation_kind": "numeric"}, "holds text"),
    ],
)
def test_invalid_parts_are_rejected(observation, options, message):
    with pytest.raises(ope.InputError, match=message):
        build_log(observation, **options)


def build_action_log(**options):
    columns = {"action": [[0, 3], [1, 1]], "action_ranges": RANGES, "episode": ["a", "a"], "step": [1, 0]}
    return build_log(None, **columns | options)


def test_actions_in_parts():
    log = build_action_log(action=[[0.0, 3], [1, 1]], action_mask=[[1, 0, 0, 0, 1], [1, 1, 1, 0, 0]])
    assert log.has_action_parts and not log.continuous and log.action_index is None
    assert log.take(np.array([0])).part_columns.tolist() == [[1, 2], [0, 4]]
    assert not build_action_log(action_ranges=None).has_action_parts
    assert not build_action_log(action=[[5], [0]]).has_action_parts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action": [[0, 3], [1, 0]]}, r"part 1 of \[1 0\] is outside range\(1, 4\) in episode a, step 0"),
        ({"action": [[0, 1, 1]] * 2}, "has 3 parts"),
        ({"action_ranges": [2, 3]}, "nonempty range"),
        ({"action_mask": np.ones((2, 6))}, "has 6 columns, expected 5"),
        ({"action_mask": [[1, 1, 1, 1, 0]] * 2}, r"step 1: the action is \[0 3\] .* part 1 is \[1 1 0\]"),
        ({"action_mask": [[0, 0, 1, 1, 1]] * 2}, "allows no action in episode a, step 1"),
        ({"behavior_prob": np.full((2, 6), 1 / 6)}, "actions are in parts"),
    ],
)
def test_invalid_actions_in_parts_are_rejected(options, message):
    with pytest.raises(ope.InputError, match=message):
        build_action_log(**options)
