"""Counts that differ within one state: of calls, of skipped calls, and of groups that joined late."""

import numpy as np
import optax
import pytest

import optax_extras as ox
from support import assert_identical, train
from support.switching import AFTER, BEFORE, PARAMS, RATE, as_dicts, drift

ADAMW, SCHEDULE, guarded = ox.adamw(RATE), optax.scale_by_schedule(RATE), ox.skip_nonfinite
HEAD = ox.by_path({"head/*": True}, default=False)
WITH_SKIPS = [*BEFORE[:4], *[optax.tree.scale(np.nan, PARAMS)] * 3]


def groups(old, new=None):
    return ox.partition({False: old, True: new or old}, HEAD)


def schedules(state):
    names = "ScheduleState", "ScaleByScheduleState"
    found = optax.tree.get_all_with_path(state, "count", lambda path, _: path[-1].tuple_name in names)
    return [int(count) for _, count in found]


@pytest.mark.parametrize(
    ("around", "part", "gradients", "expected"),
    [
        (lambda tx: ox.with_bfloat16_state(guarded(tx)), ADAMW, WITH_SKIPS, [4] * 4),
        (lambda tx: ox.chain(guarded(tx), SCHEDULE), ADAMW, WITH_SKIPS, [4, 4, 4, 4, 7]),
        (ox.chain, ox.chain(ox.accumulate(ADAMW, 2), SCHEDULE), BEFORE[:6], [3, 3, 6] * 2),
    ],
    ids=["format outside a guard", "schedule outside a guard", "schedule outside a window"],
)
def test_a_thawed_groups_schedules_stand_where_its_neighbours_do(around, part, gradients, expected):
    params, state = train(ox.freeze(around(part), HEAD), PARAMS, gradients)
    assert schedules(ox.migrate(as_dicts(state), around(groups(part)), params)) == expected


def test_a_thawed_group_goes_by_the_leaves_in_its_own_window():
    def with_window(tx):
        labels = ox.by_path({"*/bias": "free"}, default="window")
        return ox.partition({"free": ADAMW, "window": ox.accumulate(tx, 3)}, labels)

    params, state = train(ox.freeze(with_window(ADAMW), HEAD), PARAMS, BEFORE[:6])
    assert schedules(ox.migrate(state, with_window(groups(ADAMW)), params)) == [6, 6, 2, 2, 2, 2]


@pytest.mark.parametrize("part", [optax.adam(0.1), optax.apply_if_finite(optax.adam(0.1), 5)])
def test_a_late_group_without_a_schedule_gets_one_at_the_runs_step(part):
    params, state = train(ox.freeze(part, HEAD), PARAMS, BEFORE)
    params, state = train(groups(part), params, AFTER[:2], ox.migrate(state, groups(part), params))
    migrated = ox.migrate(state, ox.chain(groups(ADAMW), SCHEDULE), params)
    assert schedules(migrated) == [9] * 5 and migrated[0].inner_states[True].inner_state[2].count == 2


@pytest.mark.slow
def test_schedules_on_both_sides_of_a_guard_keep_their_own_counts():
    old = ox.chain(guarded(ADAMW), SCHEDULE)
    params, state = train(old, PARAMS, WITH_SKIPS)
    assert_identical(ox.migrate(state, old, params), state)
    assert schedules(ox.migrate(state, ox.chain(ox.add_decayed_weights(), guarded(ADAMW)), params)) == [
        7,
        4,
        4,
    ]
    for new in (ox.chain(ADAMW, SCHEDULE), guarded(ox.chain(ADAMW, SCHEDULE))):
        assert drift(old, new, params, state, ox.migrate(state, new, params)) < 1e-5


def test_a_schedule_of_calls_keeps_its_place_when_the_window_goes():
    params, state = train(ox.chain(ox.accumulate(ADAMW, 3), SCHEDULE), PARAMS, BEFORE[:6])
    assert schedules(ox.migrate(state, ox.chain(ADAMW, SCHEDULE), params)) == [2, 2, 6]


@pytest.mark.parametrize("inner", [guarded(ADAMW), optax.apply_if_finite(optax.adam(RATE), 5)])
def test_which_of_two_counts_goes_on_is_the_users_choice(inner):
    params, (inside, outside) = train(ox.chain(inner, SCHEDULE), PARAMS, WITH_SKIPS)
    with pytest.raises(ValueError, match=r"ambiguous: `source` has \[4, 7\]"):
        ox.migrate((inside, outside), guarded(ADAMW), params)
    moments = optax.tree.get(inside, "ScaleByAdamState")
    assert schedules(ox.migrate([inside], guarded(ADAMW), params)) == [4, 4]
    assert schedules(ox.migrate([moments, outside], guarded(ADAMW), params)) == [7, 7]
