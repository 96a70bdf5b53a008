"""d3rlpy's FQE on one log and target. `fqe_worker.py JOB` runs in d3rlpy's environment and prints JSON.

Tuned settings: 128 x 128 units, learning rate 1e-3, 12,000 updates of 100 rows, standardized inputs, returns
scaled to about 1, the step as a feature with the horizon as terminal, and the mean of the last four
checkpoints. The target network is updated every 10 or 30 updates: the task's `fqe_update_interval`.
"""

import json
import pickle
import sys
import time
from types import SimpleNamespace

import d3rlpy
import numpy as np
import structlog
import torch


def main(path: str) -> None:
    with open(path, "rb") as file:  # noqa: PTH123
        log, controller, gamma, update_interval, seed = pickle.load(file)  # Written by the benchmark.
    torch.set_num_threads(1)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    d3rlpy.seed(seed)
    start_time, rng = time.process_time(), np.random.default_rng(seed)
    mean, scale = log["observation"].mean(axis=0), log["observation"].std(axis=0) + 1e-8
    time_feature = 2 * log["step"] / log["horizon"] - 1
    inputs = np.column_stack(((log["observation"] - mean) / scale, time_feature)).astype(np.float32)
    is_first_step = log["step"] == 0
    return_scale = np.abs(
        np.add.reduceat(log["reward"] * gamma ** log["step"], np.flatnonzero(is_first_step))
    ).mean()

    def clip_actions(actions: np.ndarray) -> np.ndarray:
        return actions if controller.n_actions else actions.clip(*log["action_bounds"]).astype(np.float32)

    def sample_actions(batch: np.ndarray) -> np.ndarray:
        return clip_actions(controller.sample(batch[:, :-1] * scale + mean, rng))

    dataset = d3rlpy.dataset.MDPDataset(
        inputs,
        clip_actions(log["action"]),
        (log["reward"] / return_scale).astype(np.float32),
        np.roll(is_first_step, -1).astype(np.float32),
        action_size=controller.n_actions or None,
    )
    target = SimpleNamespace(
        impl=SimpleNamespace(predict_best_action=lambda x: torch.as_tensor(sample_actions(x.numpy())))
    )
    config = d3rlpy.ope.FQEConfig(
        learning_rate=1e-3,
        encoder_factory=d3rlpy.models.VectorEncoderFactory([128, 128]),
        batch_size=100,
        gamma=gamma,
        target_update_interval=update_interval,
    )
    fqe = (d3rlpy.ope.DiscreteFQE if controller.n_actions else d3rlpy.ope.FQE)(algo=target, config=config)
    starts, values = np.repeat(inputs[is_first_step], 10, axis=0), []
    for _ in fqe.fitter(
        dataset, 12_000, 1000, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False
    ):
        values.append(return_scale * fqe.predict_value(starts, sample_actions(starts)).mean())
    print(json.dumps({"value": float(np.mean(values[-4:])), "seconds": time.process_time() - start_time}))


if __name__ == "__main__":
    main(sys.argv[1])
