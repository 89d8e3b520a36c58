"""Checks the planners of src/offload on random inputs, against simulations of their plans."""

import random

import pytest

from headrace import _native


@pytest.mark.parametrize("seed", range(40))
def test_no_fetch_overwrites_a_piece_that_is_still_needed(seed):
    rng = random.Random(seed)
    sizes = [
        [rng.randint(1, 1 << rng.randint(1, 20)) for _ in range(rng.randint(0, 3))]
        for _ in range(rng.randint(1, 60))
    ]
    wanted = rng.choice([None, 1, 1 << 20, 1 << 30])
    pieces, ring = _native.plan_state([(each, 0) for each in sizes], wanted, rng.choice([0, 9999]))
    assert [i for piece in pieces for i in range(piece.begin, piece.end)] == [*range(len(sizes))]

    placed = []
    for index, piece in enumerate(pieces):
        assert piece.fetch_after <= index
        own = [size for each in sizes[piece.begin : piece.end] for size in each]
        for begin, size in zip(piece.offsets, own, strict=True):
            assert begin % 512 == 0
            assert begin + size <= ring
            for other, other_begin, other_end in placed:
                assert (
                    other < piece.fetch_after or begin >= other_end or other_begin >= begin + size
                )
            placed.append((index, begin, begin + size))


def test_the_ring_holds_about_a_fifth_of_the_state():
    pieces, ring = _native.plan_state([([1 << 20] * 2, 0)] * 500, None, 0)
    assert 200 << 20 <= ring <= 220 << 20
    assert 0.18 < sum(piece.fetch_after == 0 for piece in pieces) / len(pieces) < 0.22


def run_pass(planner, sizes, order):
    """Gives a pass's schedule, and its actions at each event."""
    schedule = planner.schedule(1 << 20)
    actions = [schedule.save(index, size, index) for index, size in enumerate(sizes)]
    return schedule, [*actions, schedule.end_forward(), *map(schedule.use, order)]


@pytest.mark.parametrize("seed", range(40))
def test_a_planned_pass_never_waits_for_the_link(seed):
    rng = random.Random(seed)
    count, rate = 50, rng.choice([3e8, 1e9, 1e10])
    sizes = [rng.randint(1, 4 << 20) for _ in range(count)]
    order = sorted(range(count), key=lambda index: rng.uniform(0, 3) - index)
    intervals = [rng.uniform(1e-4, 4e-3) for _ in range(2 * count)]
    planner = _native.ActivationPlanner(None)
    planner.learn(run_pass(planner, sizes, order)[0], intervals, 0, rate)

    out_until, in_until, left, back = 0, 0, {}, {}
    for event, actions in enumerate(run_pass(planner, sizes, order)[1]):
        now = sum(intervals[:event])
        for each in actions.offload:
            left[each] = out_until = max(out_until, now) + sizes[each] / rate
        assert all(left[each] <= now for each in actions.release)
        for each in actions.fetch:
            back[each] = in_until = max(in_until, now) + sizes[each] / rate
        if event > count:
            assert back.get(order[event - count - 1], 0) <= now
    assert left.keys() == back.keys()
    assert sum(sizes[each] for each in left) > 0.6 * min(sum(sizes), rate * sum(intervals) / 2)


def test_stalls_lower_what_is_offloaded():
    planner, counts = _native.ActivationPlanner(None), []
    for _ in range(6):
        schedule, actions = run_pass(planner, [1 << 22] * 100, range(99, -1, -1))
        planner.learn(schedule, [1e-3] * 200, 0.01, 2e9)
        counts.append(sum(len(each.offload) for each in actions))
    assert counts == sorted(set(counts), reverse=True)


@pytest.mark.parametrize("variation", [0, 1 << 12])
def test_what_is_offloaded_recovers_after_stalls_whether_or_not_batches_vary(variation):
    planner, counts = _native.ActivationPlanner(None), []
    for step in range(800):
        is_timed = planner.wants_next_pass()
        sizes = [(1 << 22) - step % 2 * variation] * 30
        schedule, actions = run_pass(planner, sizes, range(29, -1, -1))
        if is_timed:
            planner.learn(schedule, [1e-3] * 60, 0.01 * (2 <= step < 5), 4e9)
        counts.append(sum(len(each.offload) for each in actions))
    assert counts[5] < counts[1] == counts[-1]
