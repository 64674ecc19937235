"""Splits a run's campaigns over a Dask cluster. Each worker opens the study once."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from threading import Lock
from typing import TYPE_CHECKING, Any

import cloudpickle

from npusim import __version__, plugin_files
from npusim.accuracy.campaign import CampaignWork, named_sets
from npusim.accuracy.inject.ecc import with_ecc
from npusim.accuracy.models.base import Piece, Scoring
from npusim.engine.standalone import time_layers
from npusim.errors import InputError, require
from npusim.study.schema import Study
from npusim.study.tenants import Tenant, prepare_tenants

if TYPE_CHECKING:
    from pandas import DataFrame

_CONNECT_S = 10
_TASKS_PER_WORKER, _MOST_LOTS = 8, 32
_one_at_a_time = Lock()  # a campaign has threads of its own


@contextmanager
def campaigns_on(
    cluster: Any, study: Study, tenants: Sequence[Tenant], chip: int
) -> Iterator[None]:
    """`cluster` is a scheduler's address, or a Dask `Client` or cluster, which stays open."""
    if not any(each.stream.accuracy for each in tenants):
        raise InputError("a cluster runs campaigns, and no stream has an `accuracy`")
    dask = require("distributed", "cluster")
    is_ours = not isinstance(cluster, dask.Client)
    try:
        client = (
            dask.Client(cluster, timeout=_CONNECT_S, set_as_default=False) if is_ours else cluster
        )
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"can't reach a Dask scheduler at {cluster}: {error}") from None
    try:
        (shipped,) = client.scatter(
            [(__version__, [*plugin_files.loaded], cloudpickle.dumps(study))]
        )
        for tenant in tenants:
            if tenant.campaign:
                tenant.campaign.workers = partial(_spread, client, shipped, chip, tenant.index)
        yield
    finally:
        if is_ours:
            client.close()


def _spread(
    client: Any, shipped: Any, chip: int, index: int, work: CampaignWork, pieces: Sequence[Piece]
) -> Iterator["DataFrame"]:
    """Only a few tasks wait at a time, since a campaign may stop early."""
    workers = max(1, len(client.nthreads()))
    size = min(max(1, len(pieces) // (workers * _TASKS_PER_WORKER)), _MOST_LOTS)
    asked = None if isinstance(work, Scoring) else (list(work.protections), work.fault_model)
    tasks = (
        client.submit(_run, shipped, chip, index, asked, tuple(pieces[at : at + size]), pure=False)
        for at in range(0, len(pieces), size)
    )
    waiting = deque(islice(tasks, 2 * workers))
    try:
        while waiting:
            frames = waiting.popleft().result()
            waiting.extend(islice(tasks, 1))
            yield from frames
    finally:
        client.cancel(list(waiting))


@lru_cache(maxsize=1)
def _tenants(pickled: bytes, chip: int) -> list[Tenant]:
    """It unpickles only what the run's own process has sent."""
    return prepare_tenants(cloudpickle.loads(pickled), chip)


def _run(
    shipped: tuple, chip: int, index: int, asked: Any, pieces: Sequence[Piece]
) -> list["DataFrame"]:
    version, plugins, pickled = shipped
    if version != __version__:
        raise InputError("a worker has another version of npusim: install the same, and restart it")
    os.environ["NPUSIM_QUIET"] = "1"
    with _one_at_a_time:
        if list(plugins) != [*plugin_files.loaded]:
            plugin_files.load_plugins(plugins)
        tenant = _tenants(bytes(pickled), chip)[index]
        campaign, protections = tenant.campaign, with_ecc(tenant.protections, tenant.target)
        assert campaign
        if asked is None:
            return list(campaign.rows(Scoring(protections), pieces))
        work = campaign.experiment(
            named_sets(protections), partial(time_layers, tenant.on_one_chip)
        )
        sets = {name: work.protections[name] for name in asked[0]}
        return list(campaign.rows(work._replace(protections=sets, fault_model=asked[1]), pieces))
