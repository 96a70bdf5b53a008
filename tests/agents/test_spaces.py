"""Batches of observations have the structure, shapes and dtypes of their space."""

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

import ope
from agents.spaces import (
    count_actions,
    create_batcher,
    flatten_observations,
    get_integer_ranges,
    get_observation_options,
    to_user_observations,
)
from ope._base.trees import iterate_leaves


class MissionSpace(spaces.Space):
    """A custom space of strings, declared as MiniGrid's is."""

    def __init__(self):
        super().__init__(dtype=str)

    def sample(self):
        return str(self.np_random.choice(["go left", "open the door"]))


def sample_observations(space, count=5):
    space.seed(0)
    return [space.sample() for _ in range(count)]


def describe_leaves(tree):
    return [(path, leaf.dtype, leaf.tolist()) for path, leaf in iterate_leaves(tree)]


def build_log(space):
    batch = create_batcher(space)(sample_observations(space))
    options = get_observation_options(space)
    return batch, ope.Trajectories(observation=batch, action=[0] * 5, reward=[0] * 5, **options)


def test_numeric_dict_matches_the_batches_of_gymnasium():
    goal = spaces.Dict(position=spaces.Box(0, 1, (5, 5)), flags=spaces.MultiBinary([2, 3]))
    parts = {
        "image": spaces.Box(0, 1, (10, 10, 4), bool),
        "cell": spaces.MultiDiscrete([3, 300]),
        "goal": goal,
    }
    space = spaces.Dict(parts, direction=spaces.Discrete(4, start=-1), scale=spaces.Box(0, 1, (), np.float64))
    expected = concatenate(space, sample_observations(space), create_empty_array(space, 5))
    batch, log = build_log(space)
    for actual in (to_user_observations(batch), log.observation):
        assert describe_leaves(actual) == describe_leaves(expected)
        assert all(leaf.flags.c_contiguous for _, leaf in iterate_leaves(actual))
    assert log.observation_kind == {"cell": "categorical", "direction": "categorical"}


def test_tuple_is_flattened_unless_it_holds_text_or_a_dict():
    numbers = spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)])
    space = spaces.Tuple(
        [numbers, spaces.Text(4), spaces.Dict(mission=MissionSpace(), turn=spaces.Discrete(2))]
    )
    samples, (batch, log) = sample_observations(space), build_log(space)
    for flat, text, parts in (to_user_observations(batch), log.observation):
        assert flat.tolist() == [[item[0][0], *item[0][1]] for item in samples]
        assert (text.dtype, text.tolist()) == (object, [item[1] for item in samples])
        assert parts["mission"].tolist() == [item[2]["mission"] for item in samples]
    assert log.observation_kind == {"2.turn": "categorical"}
    assert get_integer_ranges(space) is None


def test_flattened_columns_follow_the_integer_ranges():
    space = spaces.Dict(b=spaces.MultiDiscrete([2, 2], start=[5, 7]), a=spaces.Discrete(2))
    assert get_integer_ranges(space) == [range(2), range(5, 7), range(7, 9)]
    batch = create_batcher(space)([{"b": [6, 8], "a": 1}])
    for form in (batch, to_user_observations(batch)):
        assert flatten_observations(form).tolist() == [[1, 6, 8]]


@pytest.mark.parametrize(
    "part",
    [
        spaces.Graph(spaces.Discrete(2), None),
        spaces.Sequence(spaces.Discrete(2)),
        spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1)]),
    ],
)
def test_space_without_a_fixed_shape_is_rejected(part):
    with pytest.raises(ope.InputError, match=r"observation\['items'\] has no fixed.*TransformObservation"):
        create_batcher(spaces.Dict(items=part))


@pytest.mark.parametrize(("observation", "message"), [({"x": 1}, r"has shape \(\)"), ({}, "lacks the part")])
def test_observation_outside_its_space_is_rejected(observation, message):
    with pytest.raises(ope.InputError, match=message):
        create_batcher(spaces.Dict(x=spaces.Box(0, 1, (3,))))([observation] * 3)


def test_tuple_of_actions_must_be_discrete():
    assert count_actions(spaces.Tuple([spaces.Discrete(3), spaces.Tuple([spaces.MultiBinary(2)])])) == 12
    with pytest.raises(ope.InputError, match="not discrete"):
        count_actions(spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, dtype=int)]))
