"""Splits a run's campaigns over a Dask cluster. Each worker opens the study once for a die."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from npusim.accuracy.campaign import CampaignWork, named_sets
from npusim.accuracy.inject.ecc import with_ecc
from npusim.accuracy.models.base import Assessment, Experiment, Piece, Scoring
from npusim.base.errors import InputError
from npusim.engine.standalone import time_layers
from npusim.fingerprints.specs import Fingerprints
from npusim.study.deploying import Deployment, prepare_deployments
from npusim.study.schema import Study
from npusim.study.simulation import assess
from npusim.workers.executor import Workers, start_workers

if TYPE_CHECKING:
    from pandas import DataFrame

_TASKS_PER_WORKER, _MOST_IN_A_TASK = 8, 32


class _Task(NamedTuple):
    study: Study
    chip: int
    stream: int
    experiment: dict[str, Any] | None
    """Its fields, with protections by their kinds, as a worker prepares its own. None to score."""
    pieces: Sequence[Piece]


@contextmanager
def assessing_on(cluster: Any, study: Study) -> Iterator[Callable[..., list[Assessment | None]]]:
    """Yields a function that assesses a die's deployments there, given its study and its number."""
    if not any(each.accuracy for each in study.streams):
        raise InputError("a cluster runs campaigns, and no stream has an `accuracy`")
    with closing(start_workers(_PieceRunner, Fingerprints(), cluster=cluster)) as workers:
        yield partial(_assess, workers)


def _assess(
    workers: Workers, deployments: Sequence[Deployment], study: Study, chip: int
) -> list[Assessment | None]:
    """On copies: what a fleet asks of a campaign later is no part of the workers' study."""

    def spread(deployment: Deployment) -> Deployment:
        rows = partial(_rows, workers, partial(_Task, study, chip, deployment.index))
        return replace(
            deployment, campaign=deployment.campaign and replace(deployment.campaign, workers=rows)
        )

    return assess(list(map(spread, deployments)))


def _rows(
    workers: Workers, task: Callable[..., _Task], work: CampaignWork, pieces: Sequence[Piece]
) -> Iterator["DataFrame"]:
    """Only a few tasks wait at a time, since a campaign may stop early. Dask drops those left."""
    size = min(max(1, len(pieces) // (workers.count() * _TASKS_PER_WORKER)), _MOST_IN_A_TASK)
    asked = None
    if isinstance(work, Experiment):
        kinds = {name: [x.kind for x in some] for name, some in work.protections.items()}
        asked = work._asdict() | {"protections": kinds, "time_layers": None}
    tasks = (
        workers.submit([task(asked, pieces[at : at + size])]) for at in range(0, len(pieces), size)
    )
    waiting = deque(islice(tasks, 2 * workers.count()))
    while waiting:
        if not (result := workers.result(waiting.popleft())):
            raise InputError("the campaign's workers keep dying: they may need more memory")
        (frames,), _ = result
        if isinstance(frames, InputError):
            raise frames
        waiting.extend(islice(tasks, max(1, 2 * workers.count() - len(waiting))))
        yield from frames


class _PieceRunner:
    def __init__(self, _: Mapping[str, str]) -> None:
        self._chip, self._deployments = -1, list[Deployment]()

    def run(self, task: _Task) -> list["DataFrame"]:
        study, chip, index, asked, pieces = task
        if chip != self._chip:
            self._deployments, self._chip = prepare_deployments(study, chip), chip
        deployment = self._deployments[index]
        campaign, protections = (
            deployment.campaign,
            with_ecc(deployment.protections, deployment.target),
        )
        assert campaign
        if asked is None:
            return list(campaign.rows(Scoring(protections), pieces))
        timing = partial(time_layers, deployment.on_one_chip)
        own = campaign.experiment(named_sets(protections), timing).protections
        sets = {
            name: [each for each in own[name] if each.kind in kinds]
            for name, kinds in asked["protections"].items()
        }
        work = Experiment(**asked)._replace(protections=sets, time_layers=timing)
        return list(campaign.rows(work, pieces))
