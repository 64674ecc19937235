"""The machine's state, as arrays that compiled code and Python both read.

A *lane* holds one request at a time, as a queue of *jobs*: one job for each pass. Buffer space
is counted in the picoseconds that DRAM takes to fill it, so the planner never divides.
"""

from collections.abc import Container
from typing import NamedTuple

import numpy as np

NEVER = 2**62
NONE = -1
JOB_SLOTS = 64
DEFAULT_WINDOW = 4096
MATRIX, VECTOR = 0, 1

IDLE_CAUSES = ("no work", "scheduler", "other engine", "fetch", "spill", "buffer full")
NO_WORK, HELD_BACK, OTHER_ENGINE, FETCHING, SPILLING, BUFFER_FULL = range(len(IDLE_CAUSES))


# Unsigned, so that compiled code needn't allow for Python's negative indices.
_INDICES = {"first_release", "releases", "first_spill", "spills", "rows", "transfers"}
_INDICES |= {"slot_mask", "position", "first_task", "first_order", "length", "lane", "stream"}


def integers(*names: str, indices: Container[str] = _INDICES) -> np.dtype:
    kinds = [np.uint32 if name in indices else np.int64 for name in names]
    return np.dtype(list(zip(names, kinds, strict=True)), align=True)


CHIP = integers(
    "now_ps",
    "fetched_ps",  # the paper's tm: the end of the last planned fetch
    "matrix_free_ps",  # the paper's tc
    "vector_free_ps",
    "matrix_start_ps",  # of the last planned matrix task
    "spill_free_ps",
    "capacity_ps",
    "free_ps",  # buffer space at `fetched_ps`
    "pinned_ps",  # space whose last user isn't planned yet
    "latency_ps",
    "planning_ps",  # the host's time for each layer
    "host_ps",  # when the host has planned this far
    "first_release",
    "releases",
    "first_spill",
    "spills",
    "speculating",  # a fork, which records nothing and meets no disturbance
    # The rest is the engine's; a policy that read it would see the future.
    "horizon_ps",  # when the plan will next be disturbed
    "wake_ps",  # the same, leaving retries aside: when a source must act
    "rows",
    "transfers",
    "dram_unasked_ps",
    "dram_held_ps",
    "dram_blocked_ps",
)

LANE = integers(
    "task",  # the next task's row in the table, or NONE if the lane has no work
    "serial",  # jobs finished
    "missed",  # those that ended after their deadline
    "submitted",  # jobs given
    "slot_mask",  # 0 where one job repeats for ever
    "position",  # in the job's order
    *("first_task", "first_order", "length"),  # its job's, at hand, like the next three
    *("compute_bound", "largest_fetch_ps", "arrival_ps"),
    "retry_row",  # counted from the job's first row, or NONE
    "open",  # partway through a request
    "ready_ps",  # the end of its last task
    "job_ready_ps",  # the end of its last job
    "spent_ps",  # compute in this job so far
    "matrix_spent_ps",
    "moved_ps",  # DRAM time in this job so far
    "served_ps",  # its jobs' `service_ps` so far
    "prefetched_ps",  # space that holds bytes of tasks not yet planned
    "holding_ps",  # space that holds bytes of a tile that is under way
    "landed_ps",  # the end of its last fetch
    "withheld_ps",  # space that it must leave for others' reservations
    "stream",
    "queued",  # requests that wait behind those submitted
    "seed",  # of its checks' draws; NONE: every check passes
    "draws",  # that, mixed with its job's request and pass
)

JOB = integers(
    "first_task",
    "first_order",
    "length",
    "compute_bound",  # its matrix time exceeds its DRAM time
    "largest_fetch_ps",
    "compute_ps",  # on both engines
    "matrix_ps",
    "dram_ps",
    "buffered_ps",  # see `Demand`
    "cost_ps",  # about how long it takes alone
    "service_ps",  # that, over the stream's weight
    "arrival_ps",  # of its request; NONE: when the lane's last job ends
    "deadline_ps",  # counted from the arrival
    "priority",
    "closes",  # the last pass of its request
    "wakes",  # its source must act when it ends
    "request",
    "request_step",  # added to `request` each time that a repeating job runs
    "pass_index",
)

ROW = integers(
    "lane",
    "task",
    "start_ps",
    "end_ps",
    "gate_ps",  # the scheduler held it back until then
    "after_ps",  # its predecessor's end
    "arrival_ps",
    "loaded_ps",  # how much of its fetch is in by the horizon
    "alarm",
    indices=("lane", "task"),
)

RELEASE = integers("at_ps", "size_ps")
SPAN = integers("lane", "start_ps", "end_ps")


class Timeline(NamedTuple):
    """The predicted state after the tasks planned so far, and the plan itself."""

    chip: np.ndarray
    lanes: np.ndarray
    releases: np.ndarray
    """In order of time, from `first_release`."""
    spills: np.ndarray
    """DRAM time that planned tasks have claimed, from `first_spill`."""
    jobs: np.ndarray
    tasks: np.ndarray
    order: np.ndarray
    rows: np.ndarray
    transfers: np.ndarray
    """The pieces of the plan's fetches."""
