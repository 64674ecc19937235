"""The SimPy model and the kernel write the same trace, plan by plan."""

from unittest.mock import patch

import numpy as np
import pandas as pd
from hypothesis import given, settings
from random_machines import studies

import npusim
from npusim.engine import model
from npusim.engine.plans import planned_end_ps

TIMES = ("gate_ps", "after_ps", "fetched_ps", "start_ps", "end_ps")


def trace(timeline, stop_ps):
    """What has happened by then. Times outside the plan's span are all alike."""
    opened_ps, rows = timeline.plan[0]["now_ps"], timeline.rows[: timeline.plan[0]["rows"]]
    found = {name: rows[name].clip(opened_ps, stop_ps).tolist() for name in TIMES}
    found |= {name: rows[name].tolist() for name in ("loaded_bytes", "took_ps", "left_ps")}
    ends_ps = rows["ends_ps"].clip(opened_ps, stop_ps)
    found["ends_ps"] = np.where(rows["took_ps"] > 0, ends_ps, 0)[:, 1:].tolist()
    for at, track in enumerate(timeline.tracks.ravel()):
        pieces = []
        for start_ps, end_ps, *op in timeline.spans[track["base"] : track["stop"]].tolist():
            if start_ps >= stop_ps:
                break
            if pieces and pieces[-1][1:] == [start_ps, *op]:
                start_ps = pieces.pop()[0]
            pieces.append([start_ps, min(end_ps, stop_ps), *op])
        found[f"track {at}"] = pieces
    return found


@given(studies())
@settings(max_examples=150)
def test_the_model_and_the_kernel_agree(study):
    plans = []

    class Compared(model.Machine):
        def __init__(self, queues, times, running, limit_ps, is_last):
            self.timeline, self.stop_ps = queues.timeline, planned_end_ps(queues.timeline, is_last)
            self.predicted = trace(self.timeline, self.stop_ps)
            super().__init__(queues, times, running, limit_ps, is_last)

        def stop_at(self, now_ps):
            assert super().stop_at(now_ps) == self.stop_ps
            assert trace(self.timeline, self.stop_ps) == self.predicted
            plans.append(self.stop_ps)
            return self.stop_ps

    with patch.object(model, "Machine", Compared):
        stepped = npusim.run({**study, "stepping": True})
    passed = npusim.run(study)
    assert plans and passed.summary == stepped.summary
    for table in ("tasks", "requests", "fetches"):
        pd.testing.assert_frame_equal(passed.tables[table], stepped.tables[table], check_exact=True)
