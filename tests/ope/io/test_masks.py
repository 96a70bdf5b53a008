"""`read_log` finds the action mask in a user's table."""

import numpy as np
import pandas as pd
import pytest

import ope

MASK = np.array([[1, 1, 0], [0, 1, 1], [1, 0, 0], [1, 1, 1]], dtype=bool)
COLUMNS = {
    "episode": [7, 7, 8, 8],
    "action": [0, 1, 0, 1],
    "reward": [1, 2, 3, 4],
    "behavior_prob": [0.5] * 4,
}
FORMS = {
    "lists": {"action_mask": MASK.tolist()},
    "integer arrays": {"infos/action_mask": list(MASK.astype(np.int8))},
    "boolean arrays": {"action_masks": list(MASK)},
    "columns": {f"action_mask_{action}": MASK[:, action] for action in (2, 0, 1)},
    "short names": {f"Mask {action}": np.where(MASK[:, action], "yes", "no") for action in range(3)},
}


def read_columns(mask_columns, columns=None, **options):
    return ope.read_log(COLUMNS | mask_columns, columns, **options)


@pytest.mark.parametrize("form", FORMS)
def test_mask_is_read_from_a_frame_and_from_csv(form, tmp_path):
    (frame := pd.DataFrame(COLUMNS | FORMS[form])).to_csv(path := tmp_path / "log.csv", index=False)
    for source in (frame, path):
        assert np.array_equal(ope.read_log(source).action_mask, MASK)


def test_mask_restricts_the_target():
    log = read_columns(FORMS["columns"] | {f"target_prob_{action}": [1 / 3] * 4 for action in range(3)})
    # The ratios are 1, 1, 2 and 2/3.
    expected = (1 + 2 + 2 * 3 + 4 / 3 * 4) / 2
    assert ope.evaluate(log, estimators=["sis"], assume_ended=True)["sis"].value == pytest.approx(expected)


def test_columns_match_actions_by_label():
    columns = {f"ok_{label}": MASK[:, index] for index, label in enumerate("abc")} | {"action": list("abab")}
    log = read_columns(columns, {"action_mask": "ok_*"}, action_labels=["c", "a", "b"])
    assert np.array_equal(log.action_mask, MASK[:, [2, 0, 1]])
    assert read_columns(columns, {"action_mask": "ok_*"}).action_labels == ("a", "b", "c")


@pytest.mark.parametrize("columns", [{"mask": [1] * 4}, {"mask_worn": [1, 1, 0, 0]}, {"mask_0": [0.3] * 4}])
def test_unrelated_columns_stay_extras(columns):
    log = read_columns(columns)
    assert log.action_mask is None and log.extra.keys() == columns.keys()


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"action_mask": MASK[[0, 1, 1, 3]]},
            r"excludes .* episode 8, step 0: the action is 0 .* is \[0 1 1\]",
        ),
        ({"action_mask": MASK * [[1], [0], [1], [1]]}, r"no action in episode 7, step 1: .* is \[0 0 0\]"),
        ({"action_mask": [6, 3, 4, 7]}, "one value per row"),
        ({"action_mask": [[0, 1], [1, 2], [0], [0, 1, 2]]}, "same nonzero count"),
        ({"mask_0": [1] * 4, "mask_2": MASK[:, 2]}, "is for action 1"),
        ({"mask_0": [1, 0, 1, 2], "mask_1": MASK[:, 1]}, "row 3, column 'mask_0': 2.0 is neither"),
        ({"action_mask": MASK, "action": list("abab"), "target_action": list("abca")}, "action_labels="),
    ],
)
def test_invalid_mask_is_rejected_unless_it_is_disabled(columns, message):
    with pytest.raises(ope.InputError, match=message):
        read_columns(columns)
    assert read_columns(columns, {"action_mask": None}).action_mask is None
