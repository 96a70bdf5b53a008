"""The example in docs/control.md, which needs a saved Stable-Baselines3 model."""

from pathlib import Path

from stable_baselines3 import SAC

GUIDE = Path(__file__).parents[2] / "docs/control.md"


def test_the_example_ranks_a_saved_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [32]}, seed=0).learn(200).save("sac_pendulum")
    exec(GUIDE.read_text("utf-8").partition("```py\n")[2].partition("```")[0], {})
    assert {"sampled", "greedy"} <= set(capsys.readouterr().out.split())
