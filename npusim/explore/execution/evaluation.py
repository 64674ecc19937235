"""Runs one point, wherever it is sent, and keeps what the next points may need again."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from npusim.accuracy.campaign import Assessment
from npusim.compiler.protection import in_order
from npusim.errors import InputError, under_key
from npusim.explore.execution.identity import Names, hub_revision
from npusim.explore.execution.inputs import Input
from npusim.networks.model import Model
from npusim.plugin_files import blamed, files_read_by_users
from npusim.results.flat import summary_row
from npusim.study.result import Result
from npusim.study.runner import gather
from npusim.study.schema import Stream, Study
from npusim.study.simulation import assess, simulate
from npusim.study.tenants import Tenant, check_tenants, protect, read_model

ERROR = "error"
_KEPT_MODELS = 16
_KEPT_SEARCHES = 256

Row = dict[str, Any]
Finding = dict[int, Row]
"""A campaign's summary on each die."""


class PointRun(NamedTuple):
    study: Study
    names: Names
    known: dict[str, Finding]
    """Campaigns that other points have run, by name."""


class Outcome(NamedTuple):
    row: Row
    """The summary's figures or, for a point that failed, its `error` alone."""
    found: dict[str, Finding]
    read: dict[str, str]
    """The digests of the files that a user's code opened, by their paths."""


def failure(cause: str) -> Outcome:
    return Outcome({ERROR: cause}, {}, {})


class Recent(OrderedDict[Any, Any]):
    """Forgets what was used longest ago."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self._most = most

    def fetch(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self:
            self[key] = make()
            if len(self) > self._most:
                self.popitem(last=False)
        self.move_to_end(key)
        return self[key]


class PointRunner:
    """One process's share of one sweep."""

    def __init__(self) -> None:
        self._models, self._searched = Recent(_KEPT_MODELS), Recent(_KEPT_SEARCHES)
        self._digest_at_first = cache(lambda file: Input(file).digest)

    def run(self, point: PointRun) -> Outcome:
        found: dict[str, Finding] = {}
        watching: Any = files_read_by_users if point.names.has_users_code else nullcontext
        with watching() as files:
            try:
                with _one_thread(any(point.names.campaigns)):
                    row = summary_row(self._result(point, found).summary)
            except Exception as error:  # a user's plug-in may raise anything
                kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
                row, found = {ERROR: str((kind and blamed(error)) or f"{kind}{error}")}, {}
        return Outcome(row, found, {str(x): self._digest_at_first(x) for x in files or ()})

    def _result(self, point: PointRun, found: dict[str, Finding]) -> Result:
        study, models, streams = point.study, [], []
        for index, (stream, name) in enumerate(zip(study.streams, point.names.models, strict=True)):
            with under_key("streams", index):
                model, accuracy = self._models.fetch(
                    name, partial(_read, stream, point.names.revisions[index])
                )
            models.append(model)
            streams.append(stream.model_copy(update={"accuracy": accuracy}))
        study = study.model_copy(update={"streams": tuple(streams)})
        run_chip = partial(self._run_chip, point, models, found)
        if not study.chips:
            return run_chip(study, 0)
        from npusim.study.chips import run_chips

        return run_chips(study, run_chip)

    def _run_chip(
        self,
        point: PointRun,
        models: list[Model],
        found: dict[str, Finding],
        study: Study,
        chip: int,
    ) -> Result:
        tenants, names = check_tenants(study, chip, models), point.names.campaigns
        for index, (tenant, name) in enumerate(zip(tenants, names, strict=True)):
            if tenant.stream.protections:
                with under_key("streams", index):
                    tenants[index] = self._protected(tenant, name, name in point.known)
        run = simulate(study, tenants)
        pairs = zip(tenants, names, strict=True)
        assessments = assess(
            [replace(x, campaign=None) if n in point.known else x for x, n in pairs]
        )
        for index, (name, assessment) in enumerate(zip(names, assessments, strict=True)):
            if name and assessment:
                found.setdefault(name, {})[chip] = assessment.summary
            elif name:
                assessments[index] = Assessment(point.known[name][chip])
        return gather(study, tenants, run, assessments)

    def _protected(self, tenant: Tenant, campaign: str | None, is_known: bool) -> Tenant:
        """A search may hold samples out of its campaign, so one that is still to run repeats it."""
        given, key = tenant.stream.protections, (campaign, tenant.target.chip)
        if is_known and key in self._searched:
            others = protect(tenant, [each for each in given if not each.shares_preparation])
            prepared, kept = iter(others.protections), iter(self._searched[key])
            merged = [
                next(kept if each.shares_preparation else prepared) for each in in_order(given)
            ]
            return replace(tenant, protections=merged)
        tenant = protect(tenant, given)
        if campaign:
            self._searched.fetch(
                key, lambda: [x for x in tenant.protections if x.shares_preparation]
            )
        return tenant


def _read(stream: Stream, revision: str | None) -> tuple[Model, Any]:
    """A model's data and clean passes are kept for the very settings that opened them."""
    if revision and (found := hub_revision(stream.model)) not in (None, revision):
        raise InputError(f"a worker's cache has revision {found} of this model, not {revision}")
    return read_model(stream), stream.accuracy


def _one_thread(needs_torch: bool) -> AbstractContextManager[None]:
    """Jobs already fill the cores, and PyTorch's sums round differently on more threads."""
    if not needs_torch:
        return nullcontext()
    from npusim.accuracy.threads import one_thread

    return one_thread()
