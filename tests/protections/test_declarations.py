"""What a plug-in declares about itself, and which of that its subclasses inherit."""

from typing import ClassVar

import pytest

import npusim
from npusim import registry
from npusim.compiler.plan import Purpose
from npusim.compiler.protection import Precedence, in_order
from npusim.protections.ranger.work import Ranger
from npusim.protections.tmr.work import Tmr
from npusim.schedulers.fair import Fair


class Scan(npusim.Protection):
    """Adds a check only if the vote is in the plan already."""

    kind: str = "scan"

    def rewrite(self, plan, target, decoding):
        if all(step.purpose != Purpose.VOTE for step in plan.steps):
            return plan
        return plan._replace(steps=(*plan.steps, target.vector_step(1, 0, Purpose.CHECK)))


class ByName(Scan):
    precedence: ClassVar[Precedence] = Precedence.CHECK


class ByNumber(Scan):
    stage: ClassVar[int] = 2


class Unannotated(Scan):
    stage = 2


class Inherited(ByNumber):
    pass


@pytest.mark.parametrize("check", [ByName, ByNumber, Unannotated, Inherited, Scan])
def test_a_check_follows_the_vote_wherever_it_is_listed(check):
    protections = [check(layers="h0"), Tmr(layers="h0")]
    stream = {"model": "digits-cnn", "protections": protections}
    purposes = list(npusim.run({"streams": [stream], "requests": 1}).tasks.purpose)
    assert ("check" in purposes) == (check is not Scan)
    assert protections[0].needs_samples == (check is not Scan)


def test_the_built_in_protections_apply_in_order():
    given = (registry.build("protections", x) for x in ("ranger", "tmr", "faws", "retire"))
    assert [each.kind for each in in_order(given)] == ["retire", "faws", "tmr", "ranger"]


def test_a_subclass_keeps_its_parents_precedence_and_none_of_its_promises():
    class Mine(Ranger):
        pass

    assert Ranger.shares_preparation and Ranger.ignores_timing
    assert Mine.precedence == Precedence.CHECK
    assert not (Mine.shares_preparation or Mine.ignores_timing)


def test_a_scheduler_is_steady_only_with_a_plan_that_is_declared_so():
    class Renamed(Fair):
        kind: str = "renamed"

    class Replanned(Fair):
        def plan(self, queues): ...

    class Chooser(npusim.Scheduler):
        def choose(self, snapshot): ...

    assert [x.is_steady for x in (Renamed, Replanned, Chooser)] == [True, False, False]
