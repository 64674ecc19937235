"""A beam search over forks of the kernel. A step is one task and the vector work behind it."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from npusim.base.jit import kernel
from npusim.engine.kernel import copy_state, is_ready, issue
from npusim.engine.slots import mix, next_task
from npusim.engine.state import (
    AT_ONCE,
    NONE,
    PARTITION,
    PLAN,
    RELEASE,
    SLOT,
    SPAN,
    TRACK,
    Timeline,
    table,
)
from npusim.schedulers import view
from npusim.schedulers.beam_cost import is_ahead, matrix_price, prospects, worth
from npusim.schedulers.picks import trails

MOST_TASKS_IN_STEP = 5
# Plans that have done the same tasks compete only if their backlogs are alike, to this many parts
# of the buffer.
_BACKLOG_PARTS = 12
_TAG_BITS = 11
_LEAST_WIDTH = 4

_NODE = np.dtype(
    [
        ("cost", "f8"),
        ("banked", "f8"),  # minus the worth of the work done
        ("progress", "u8"),  # a hash of how many steps each slot has taken
        ("tag", "u8"),  # that, and the backlog
        ("slot", "i8"),
        *((name, "u4") for name in ("fork", "parent", "heirs")),
    ],
    align=True,
)


class Beam(NamedTuple):
    """Working memory, which holds nothing from one search to the next."""

    plans: np.ndarray
    partitions: np.ndarray
    slots: np.ndarray
    releases: np.ndarray
    tracks: np.ndarray
    spans: np.ndarray
    spare_forks: np.ndarray
    nodes: np.ndarray
    """For each step, the plans kept, best first."""
    children: np.ndarray
    child_by_tag: np.ndarray
    paths: np.ndarray
    """For each partition, the best plan's slots."""
    cursors: np.ndarray
    """How far each has been followed."""


@lru_cache(maxsize=2)
def new_beam(
    width: int, depth: int, window: int, slots: int, partitions: int, parts: int, spans: int
) -> Beam:
    room = window + depth * MOST_TASKS_IN_STEP + 5  # odd-sized, so that forks share no cache sets
    return Beam(
        plans=np.zeros((width, 1), PLAN),
        partitions=np.zeros((width, partitions), PARTITION),
        slots=np.zeros((width, slots), SLOT),
        releases=np.empty((width, room), RELEASE),
        tracks=np.zeros((width, parts, 2), TRACK),
        spans=np.empty((width, spans // window * room), SPAN),
        spare_forks=np.zeros(width, np.uint32),
        nodes=np.zeros((depth + 1, width), _NODE),
        children=np.zeros(width * slots, _NODE),
        child_by_tag=np.zeros(2**_TAG_BITS, np.uint32),
        paths=np.zeros((partitions, depth), np.int64),
        cursors=np.zeros(partitions, table("step", "steps", "tasks")),
    )


@kernel
def search(t: Timeline, beam: Beam, path: np.ndarray) -> int:
    """Fills `path`, and returns its length, which is short only if the work runs out."""
    price, width = matrix_price(t), _width(t, len(beam.spare_forks))
    copy_state(t, _fork(t, beam, 0))
    root = beam.nodes[0, 0]
    root.banked = root.progress = root.fork = 0
    for at in range(len(beam.spare_forks) - 1):
        beam.spare_forks[at] = at + 1
    alive, depth = 1, 0
    while depth < len(path):
        parents = beam.nodes[depth, :alive]
        children = beam.children[: _propose(t, beam, parents, price)]
        if not len(children):
            break
        depth, alive = depth + 1, min(width, len(children))
        _keep_best(children, beam.nodes[depth, :alive])
        _inherit(t, beam, parents, beam.nodes[depth, :alive], price)
    best = 0
    for step in range(depth, 0, -1):
        path[step - 1], best = beam.nodes[step, best].slot, beam.nodes[step, best].parent
    return depth


@kernel
def _width(t: Timeline, most: int) -> int:
    """Each plan has a child for every slot with work, so that more of those leave fewer plans."""
    working = 0
    for index in view.own_slots(t):
        working += t.slots[index].task != NONE
    return min(most, max(_LEAST_WIDTH, 2 * most // working))


@kernel
def _fork(t: Timeline, beam: Beam, at: int) -> Timeline:
    own = beam.partitions[at], beam.slots[at], beam.releases[at], beam.tracks[at], beam.spans[at]
    return Timeline(
        beam.plans[at],
        t.parts,
        own[0],
        own[1],
        own[2],
        own[3],
        own[4],
        t.jobs,
        t.tasks,
        t.order,
        t.rows,
    )


@kernel
def _propose(t: Timeline, beam: Beam, parents: np.ndarray, price: float) -> int:
    """Scores every next step of every plan, keeping the best of those that end up alike."""
    count, parts_per_ps = 0, _BACKLOG_PARTS / max(1, view.fill_ps(t))
    for at in range(len(parents)):
        parent, fork = parents[at], _fork(t, beam, parents[at].fork)
        parent.heirs = 0
        for index in view.own_slots(t):
            if not is_ready(fork, index) or is_ahead(fork, index):
                continue
            banked = parent.banked - worth(fork, next_task(fork, fork.slots[index]), price)
            cost, backlog_ps = prospects(fork, index, price)
            progress = parent.progress + mix(np.uint64(0), index)
            tag = progress + mix(np.uint64(1), int(min(backlog_ps * parts_per_ps, _BACKLOG_PARTS)))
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
            child.cost, child.banked, child.parent, child.slot = banked + cost, banked, at, index
            child.progress, child.tag = progress, tag
    return count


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
def _inherit(t: Timeline, beam: Beam, parents: np.ndarray, nodes: np.ndarray, price: float) -> None:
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
        node.banked += _take_step(_fork(t, beam, node.fork), node.slot, price)


@kernel
def _take_step(fork: Timeline, index: int, price: float) -> float:
    """Returns what there is to bank, beyond the worth of the step's first task."""
    slot, banked = fork.slots[index], 0.0
    for taken in range(MOST_TASKS_IN_STEP):
        if taken and not trails(fork, index):
            break
        banked -= worth(fork, next_task(fork, slot), price) if taken else 0.0
        issue(fork, index, AT_ONCE, 0)
    return banked
