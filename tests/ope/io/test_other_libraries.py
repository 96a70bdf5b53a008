"""Minari's datasets and RLlib's offline files."""

import base64
import json
import pickle
from importlib.util import find_spec

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import ope

minari = pytest.importorskip("minari")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

BEHAVIOR = np.array([0.1, 0.2, 0.3, 0.4])


class WithPropensity(gym.Wrapper):
    def __init__(self, env, placeholder):
        super().__init__(env)
        self.filler = placeholder

    def reset(self, **options):
        return self.env.reset(**options)[0], {"behavior_prob": self.filler}

    def step(self, action):
        return *self.env.step(action)[:4], {"behavior_prob": float(BEHAVIOR[action])}


@pytest.fixture(autouse=True)
def set_datasets_path(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


requires_hdf5 = pytest.mark.skipif(not find_spec("h5py"), reason="h5py is not installed")
HDF5 = pytest.param("hdf5", marks=requires_hdf5)


def collect_dataset(placeholder, data_format):
    wrapped_env = WithPropensity(gym.make("FrozenLake-v1"), placeholder)
    env = minari.DataCollector(wrapped_env, record_infos=True, data_format=data_format)
    rng = np.random.default_rng(0)
    for seed in range(4):
        env.reset(seed=seed)
        while not any(env.step(rng.choice(4, p=BEHAVIOR))[2:4]):
            pass
    return env.create_dataset("lake-v0")


def build_dataset(infos, observation_space=None, observations=(0, 1, 2), data_format="arrow"):
    from minari.data_collector import EpisodeBuffer

    episode = EpisodeBuffer(
        observations=observations if observation_space else list(observations),
        actions=[-1, 0],
        rewards=[1.0, 2.0],
        terminations=[False, True],
        truncations=[False, False],
        infos=infos,
    )
    spaces = {
        "observation_space": observation_space or gym.spaces.Discrete(3),
        "action_space": gym.spaces.Discrete(2, start=-1),
    }
    return minari.create_dataset_from_buffers("buffers-v0", [episode], data_format=data_format, **spaces)


@pytest.mark.parametrize("data_format", [HDF5, "arrow"])
@pytest.mark.parametrize("placeholder", [np.nan, 0.0, 1.0])
def test_collector_infos_are_aligned_with_actions(placeholder, data_format, tmp_path):
    dataset = collect_dataset(placeholder, data_format)
    for log in (ope.read_log(dataset), ope.read_log(tmp_path / "lake-v0")):
        assert (log.n_episodes, len(log), log.horizon) == (4, dataset.total_steps, 100)
        assert log.behavior_prob.tolist() == BEHAVIOR[log.action].tolist()
        assert (log.observation[log.episodes.first] == 0).all()


@pytest.mark.parametrize("data_format", [HDF5, "arrow", "parquet"])
def test_dataset_directory(data_format, tmp_path):
    build_dataset({"behavior_prob": [np.nan, 0.5, 0.25], "target_prob": [0, 0, 0.5]}, data_format=data_format)
    log = ope.read_log(tmp_path / "buffers-v0")
    assert (log.behavior_prob.tolist(), log.targets["target"].tolist()) == ([0.5, 0.25], [0, 0.5])
    assert (log.observation.tolist(), log.next_observation.tolist()) == ([0, 1], [1, 2])


def test_ambiguous_infos_need_an_explicit_alignment():
    dataset = build_dataset({"behavior_prob": [0.5, 0.25, 0.75], "unused": [3, 4, 5]})
    with pytest.raises(ope.InputError, match=r"T \+ 1 entries"):
        ope.read_log(dataset)
    assert ope.read_log(dataset, infos="step").behavior_prob.tolist() == [0.25, 0.75]
    log = ope.read_log(dataset, infos={"behavior_prob": "observation"})
    assert (log.behavior_prob.tolist(), log.extra, log.action_labels) == ([0.5, 0.25], {}, (-1, 0))


@pytest.mark.parametrize(
    ("values", "data_format"),
    [
        pytest.param([0.5, 0.25], "hdf5", marks=requires_hdf5),
        ([0.5, 0.25, np.nan], "arrow"),
        ([0, 0.5, 0.25], "arrow"),
    ],
)
def test_infos_of_either_length(values, data_format):
    dataset = build_dataset({"p": values}, data_format=data_format)
    assert ope.read_log(dataset, {"behavior_prob": "p"}).behavior_prob.tolist() == [0.5, 0.25]


def test_placeholder_of_one_key_does_not_shift_another():
    dataset = build_dataset(
        {"behavior_prob": [np.nan, 0.5, 0.5], "target_prob": np.array([[0.1, 0.9], [0.2, 0.8], [1, 0]])}
    )
    with pytest.raises(ope.InputError, match="column 'target_prob'"):
        ope.read_log(dataset)


def test_dict_observations_keep_their_parts_unless_they_are_mapped():
    space = gym.spaces.Dict({"b": gym.spaces.Discrete(9), "a": gym.spaces.Box(0, 9, (2,))})
    observations = {"b": np.array([5, 6, 7]), "a": np.arange(6, dtype=np.float32).reshape(3, 2)}
    log = ope.read_log(dataset := build_dataset({"behavior_prob": [0.5, 0.5, 0.5]}, space, observations))
    np.testing.assert_equal(log.next_observation, {"a": np.array([[2, 3], [4, 5]]), "b": np.array([6, 7])})
    assert (log.observation["a"].dtype, log.observation_kind, log.extra) == ("f4", {"b": "categorical"}, {})
    assert ope.read_log(dataset, {"next_observation": None}).next_observation is None
    log = ope.read_log(dataset, {"observation": "observation.*"})
    assert log.observation.tolist() == [[0, 1, 5], [2, 3, 6]]
    assert log.next_observation[-1].tolist() == [4, 5, 7]


def test_text_beside_a_tuple_of_numbers():
    pair = gym.spaces.Tuple([gym.spaces.Box(0, 9, (2,), np.uint8), gym.spaces.Discrete(3)])
    space = gym.spaces.Dict({"pair": pair, "mission": gym.spaces.Text(9)})
    pairs = np.arange(6, dtype=np.uint8).reshape(3, 2), np.arange(3)
    observations = {"pair": pairs, "mission": ["go", "go", "stop"]}
    parts = ope.read_log(build_dataset({"behavior_prob": [0.5] * 3}, space, observations)).next_observation
    assert (parts["pair"].tolist(), parts["mission"].tolist()) == ([[2, 3, 1], [4, 5, 2]], ["go", "stop"])


def test_mask_in_infos_describes_the_following_action():
    mask = np.int8([[1, 0], [0, 1], [1, 1]])
    log = ope.read_log(build_dataset({"behavior_prob": [0.5] * 3, "action_mask": mask}), infos="step")
    assert log.action_mask.tolist() == mask[:2].tolist()


def test_mask_in_infos_that_the_behavior_policy_ignored_is_not_applied():
    dataset = build_dataset({"behavior_prob": [0.5] * 3, "action_mask": np.int8([[1, 0]] * 3)})
    with pytest.warns(UserWarning, match="was not applied"):
        log = ope.read_log(dataset)
    assert log.action_mask is None and "action_mask" in log.extra


def test_a_time_limit_that_is_a_float():
    dataset = build_dataset({"behavior_prob": [0.5, 0.5, 0.5]})
    dataset._env_spec = gym.envs.registration.EnvSpec("Maze-v0", max_episode_steps=1e6)
    assert ope.read_log(dataset).horizon == 1_000_000


@pytest.mark.parametrize("data_format", [HDF5, "arrow"])
def test_an_unused_info_may_hold_any_text(data_format):
    log = ope.read_log(
        build_dataset({"behavior_prob": [0.5] * 3, "site": ["Zürich"] * 3}, data_format=data_format)
    )
    assert log.extra["site"].tolist() == ["Zürich"] * 2


def test_a_time_limit_inside_a_frame_skip_counts_frames():
    env = gym.wrappers.MaxAndSkipObservation(gym.make("MountainCar-v0"), skip=4)
    env = minari.DataCollector(env, data_format="arrow")
    for seed in range(2):
        env.reset(seed=seed)
        while not any(env.step(1)[2:4]):
            pass
    assert ope.read_log(env.create_dataset("skip-v0"), {"behavior_prob": 1.0}).horizon == 50


def test_dataset_that_would_run_code_is_rejected(tmp_path):
    (tmp_path / "metadata.json").write_text('{"env_spec": "{}"}')
    with pytest.raises(ope.InputError, match="would run the code"):
        ope.read_log(tmp_path)


RLLIB = {
    "eps_id": [11, 11, 12],
    "t": [0, 1, 0],
    "obs": [[0.5, 1.0], [1.5, 1.0], [2.5, 1.0]],
    "new_obs": [[1.5, 1.0], [3.5, 1.0], [4.5, 1.0]],
    "actions": [0, 1, 1],
    "prev_actions": [0, 0, 0],
    "rewards": [1.0, 2.0, 3.0],
    "action_logp": np.log([0.5, 0.5, 0.4]).tolist(),
    "q_values": [[0, 1]] * 3,
    "terminateds": [False, True, True],
    "truncateds": [False, False, False],
    "infos": [{}, {}, {}],
}
TARGET = [0.2, 0.8, 0.6]


def test_rllib_rows(estimate_sis):
    log = ope.read_log(pd.DataFrame(RLLIB).drop(columns="infos"))
    assert (estimate_sis(log, TARGET), log.q, log.next_observation.shape) == (
        pytest.approx(3.09),
        None,
        (3, 2),
    )


def test_rllib_batches_may_split_an_episode(read_text, estimate_sis):
    batches = [{key: values[part] for key, values in RLLIB.items()} for part in (slice(1), slice(1, 3))]
    lines = "\n".join(json.dumps({"type": "SampleBatch"} | batch) for batch in batches)
    assert estimate_sis(read_text(lines, name="output.json"), TARGET) == pytest.approx(3.09)


@pytest.mark.parametrize("encode", [bytes, lambda data: base64.b64encode(data).decode()])
def test_pickled_observations_are_never_opened(encode, tmp_path, estimate_sis):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    payloads = [encode(pickle.dumps(Marker()))] * 3
    frame = pd.DataFrame(RLLIB | {"obs": payloads, "new_obs": payloads}).drop(columns="infos")
    frame.to_parquet(tmp_path / "log.parquet")
    with pytest.warns(UserWarning, match="never unpickled"):
        log = ope.read_log(tmp_path / "log.parquet")
    assert (log.observation, estimate_sis(log, TARGET)) == (None, pytest.approx(3.09))
    with pytest.raises(ope.InputError, match="never unpickled"):
        ope.read_log(frame, {"observation": "obs"})
    assert not (tmp_path / "opened").exists()
