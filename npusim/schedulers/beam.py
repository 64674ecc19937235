"""A beam search over forks of the predictor. A step is one task and the vector work behind it."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from npusim.schedulers.kernel import kernel
from npusim.schedulers.outlook import (
    DUE,
    WATCHED_JOBS,
    Outlook,
    is_ahead,
    lateness,
    prospects,
    survey,
    worth,
)
from npusim.schedulers.picks import trails
from npusim.schedulers.predictor import copy_state, is_ready, issue, next_task
from npusim.schedulers.state import CHIP, LANE, RELEASE, SPAN, Timeline

MOST_TASKS_IN_STEP = 5
# Plans that have done the same tasks compete only if their backlogs are alike, to this many parts
# of the buffer.
_BACKLOG_PARTS = 12
_TAG_BITS = 11

_NODE = np.dtype(
    [
        ("cost", "f8"),
        ("banked", "f8"),  # the lateness of jobs that have ended, less the worth of the work done
        ("progress", "u8"),  # a hash of how many steps each lane has taken
        ("tag", "u8"),  # that, and the backlog
        *((name, "u4") for name in ("fork", "parent", "lane", "heirs")),
    ],
    align=True,
)


class Beam(NamedTuple):
    """Working memory, which holds nothing from one search to the next."""

    chips: np.ndarray
    lanes: np.ndarray
    releases: np.ndarray
    spills: np.ndarray
    spare_forks: np.ndarray
    nodes: np.ndarray
    """For each step, the plans kept, best first."""
    children: np.ndarray
    child_by_tag: np.ndarray
    dues: np.ndarray
    path: np.ndarray
    """The best plan's lanes."""


@lru_cache(maxsize=2)
def new_beam(width: int, depth: int, lanes: int, window: int) -> Beam:
    room = window + depth * MOST_TASKS_IN_STEP + 5  # odd-sized, so that forks share no cache sets
    return Beam(
        chips=np.zeros((width, 1), CHIP),
        lanes=np.zeros((width, lanes), LANE),
        releases=np.empty((width, room), RELEASE),
        spills=np.empty((width, room), SPAN),
        spare_forks=np.zeros(width, np.uint32),
        nodes=np.zeros((depth + 1, width), _NODE),
        children=np.zeros(width * lanes, _NODE),
        child_by_tag=np.zeros(2**_TAG_BITS, np.uint32),
        dues=np.zeros(WATCHED_JOBS, DUE),
        path=np.zeros(depth, np.uint32),
    )


@kernel
def search(t: Timeline, beam: Beam) -> int:
    """Fills `beam.path`, and returns its length, which is short only if the work runs out."""
    outlook, width = survey(t, beam.dues), len(beam.spare_forks)
    copy_state(t, _fork(t, beam, 0))
    root = beam.nodes[0, 0]
    root.banked = root.progress = root.fork = 0
    for at in range(width - 1):
        beam.spare_forks[at] = at + 1
    alive, depth = 1, 0
    while depth < len(beam.path):
        parents = beam.nodes[depth, :alive]
        children = beam.children[: _propose(t, beam, parents, outlook)]
        if not len(children):
            break
        depth, alive = depth + 1, min(width, len(children))
        _keep_best(children, beam.nodes[depth, :alive])
        _inherit(t, beam, parents, beam.nodes[depth, :alive], outlook)
    best = 0
    for step in range(depth, 0, -1):
        beam.path[step - 1], best = beam.nodes[step, best].lane, beam.nodes[step, best].parent
    return depth


@kernel
def _fork(t: Timeline, beam: Beam, at: int) -> Timeline:
    chip, lanes, releases, spills = (
        beam.chips[at],
        beam.lanes[at],
        beam.releases[at],
        beam.spills[at],
    )
    return Timeline(chip, lanes, releases, spills, t.jobs, t.tasks, t.order, t.rows, t.transfers)


@kernel
def _propose(t: Timeline, beam: Beam, parents: np.ndarray, outlook: Outlook) -> int:
    """Scores every next step of every plan, keeping the best of those that end up alike."""
    count, parts_per_ps = 0, _BACKLOG_PARTS / max(1, t.chip[0].capacity_ps)
    for at in range(len(parents)):
        parent, fork = parents[at], _fork(t, beam, parents[at].fork)
        parent.heirs = 0
        for index in range(len(t.lanes)):
            if not is_ready(fork, index) or is_ahead(fork, index):
                continue
            banked = parent.banked - worth(fork, next_task(fork, fork.lanes[index]), outlook)
            cost, backlog_ps = prospects(fork, index, outlook)
            progress = parent.progress + _scatter(index + 1)
            tag = progress + _scatter(-1 - int(min(backlog_ps * parts_per_ps, _BACKLOG_PARTS)))
            slot = tag >> np.uint64(64 - _TAG_BITS)
            place = beam.child_by_tag[slot]
            is_taken = (
                place < count and beam.children[place].tag >> np.uint64(64 - _TAG_BITS) == slot
            )
            if not is_taken or beam.children[place].tag != tag:
                place = beam.child_by_tag[slot] = np.uint32(count)
                count += 1
            elif beam.children[place].cost <= banked + cost:
                continue
            child = beam.children[place]
            child.cost, child.banked, child.parent, child.lane = banked + cost, banked, at, index
            child.progress, child.tag = progress, tag
    return count


@kernel
def _scatter(number: int) -> Any:
    bits = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    return (bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)


@kernel
def _keep_best(children: np.ndarray, best: np.ndarray) -> None:
    """An insertion sort, since the children of sorted parents are nearly sorted."""
    for at in range(len(children)):
        place = min(at, len(best))
        while place and best[place - 1].cost > children[at].cost:
            if place < len(best):
                best[place] = best[place - 1]
            place -= 1
        if place < len(best):
            best[place] = children[at]


@kernel
def _inherit(
    t: Timeline, beam: Beam, parents: np.ndarray, nodes: np.ndarray, outlook: Outlook
) -> None:
    """Takes each kept step. A parent's last heir takes over its fork, and the others copy it."""
    spare = len(beam.spare_forks) - len(parents)
    for node in nodes:
        parents[node.parent].heirs += 1
    for parent in parents:
        if not parent.heirs:
            beam.spare_forks[spare] = parent.fork
            spare += 1
    for at in range(len(nodes)):
        node, parent = nodes[at], parents[nodes[at].parent]
        parent.heirs -= 1
        node.fork = parent.fork
        if parent.heirs:
            spare -= 1
            node.fork = beam.spare_forks[spare]
            copy_state(_fork(t, beam, parent.fork), _fork(t, beam, node.fork))
        node.banked += _take_step(_fork(t, beam, node.fork), node.lane, outlook)


@kernel
def _take_step(fork: Timeline, index: int, outlook: Outlook) -> float:
    """Returns what there is to bank, beyond the worth of the step's first task."""
    lane, banked = fork.lanes[index], 0.0
    serial = lane.serial
    for taken in range(MOST_TASKS_IN_STEP):
        if taken and not trails(fork, index):
            break
        banked -= worth(fork, next_task(fork, lane), outlook) if taken else 0.0
        issue(fork, index, 0)
    if lane.serial != serial:
        for due in outlook.dues:
            if due.lane == index and due.serial == serial:
                banked += lateness(due, lane.ready_ps)
    return banked
