"""A fleet's silent corruptions in a day, and what its protections cost it.

Its systems run the study's load all day, each on dies of its own. The figures are expectations.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from npusim.accuracy.hit_harm import come_singly
from npusim.base.units import PS_PER_S
from npusim.engine.standalone import alone_ps, time_layers
from npusim.hardware.die import draw_die
from npusim.hardware.population import evened, picks_pes
from npusim.results.safety import FIT_SECONDS
from npusim.results.shares import peak_mac_ps
from npusim.results.summary import summarise
from npusim.study.comparisons import without_protections
from npusim.study.deployment import Deployment
from npusim.study.over_dies import bad_cell_hazard, mean_over_dies
from npusim.study.schema import Study
from npusim.study.steady_load import Steady
from npusim.systems.dies import dies_differ

Figures = dict[str, Any]
_S_PER_DAY = 86_400
_CASES = ("unprotected", "protected")
_UNTRIED = np.nan, 0, np.nan
"""As an SDC rate and its interval: any of the corrupted requests may be wrong, or none."""


class _Rates(NamedTuple):
    """Of one stream on one system."""

    requests_per_s: float
    """That are delivered, as in the next."""
    corrupted_per_s: float
    stp: float
    power_w: float
    """With an equal share of what no stream causes."""
    live_share: float
    sdcs_per_s: np.ndarray
    """From standing faults, for each of the SDC rates that were asked about."""


def fleet_figures(study: Study, deployments: Sequence[Deployment], summary: Figures) -> Figures:
    npus, streams = study.system.fleet or 0, summary["streams"]
    systems, accuracies = npus / summary["npus"], [x.get("accuracy", {}) for x in streams]
    sdc_rates = np.array([_sdc_rates(*each) for each in zip(deployments, streams, strict=True)])
    own = bare = _expected(study, deployments, sdc_rates)
    if unprotected := without_protections(study, deployments):
        bare = _expected(*unprotected, sdc_rates)
    figures: Figures = {"npus": npus, "power_w": systems * sum(x.power_w for x in own)}
    if study.npu.fit:
        upsets = study.npu.fit / FIT_SECONDS * _S_PER_DAY * npus
        figures["live_upsets_per_day"] = upsets * sum(x.live_share for x in own)
    if study.npu.has_fit_beyond_array:
        safety = summary["safety"]
        wrong = float(np.array([x["wrong_answers"] for x in safety["parts"].values()], float).sum())
        figures["wrong_from_upsets_per_day"] = _or_none(wrong / FIT_SECONDS * _S_PER_DAY * systems)
    if unprotected:
        figures |= _costs(own, bare, npus, all(x.get("overloaded", True) for x in streams))
    figures["streams"] = []
    for deployment, accuracy, plain, guarded in zip(
        deployments, accuracies, bare, own, strict=True
    ):
        a_day = guarded.requests_per_s * _S_PER_DAY * systems
        stream = {"name": deployment.name, "requests_per_day": _or_none(a_day)}
        for case, each in zip(_CASES, (plain, guarded), strict=True) if study.npu.faults else ():
            stream[f"corrupted_per_day_{case}"] = _or_none(
                a_day * _share(each.corrupted_per_s, each)
            )
        figures["streams"].append(stream | _sdcs(deployment, accuracy, plain, guarded, a_day))
    return figures


def _or_none(figure: float) -> float | None:
    return None if np.isnan(figure) else figure


def _share(per_s: Any, rates: _Rates) -> Any:
    return per_s / (rates.requests_per_s or 1)


def _expected(
    study: Study, deployments: Sequence[Deployment], sdc_rates: np.ndarray
) -> list[_Rates]:
    found = []
    rows = mean_over_dies(study, deployments, partial(_measured, sdc_rates))
    for deployment, row in zip(deployments, rows, strict=True):
        requests, corrupted, stp, power_w, live_share = row[:5].tolist()
        corrupted += (requests - corrupted) * -float(np.expm1(-bad_cell_hazard(deployment)))
        found.append(_Rates(requests, corrupted, stp, power_w, live_share, row[5:]))
    return found


def _measured(sdc_rates: np.ndarray, steady: Steady) -> np.ndarray:
    """Each stream's `_Rates`, flattened."""
    run = steady.run
    summary = summarise(run, counts_hits=False)
    streams, run_s = summary["streams"], max(1, run.makespan_ps) / PS_PER_S
    common_w = (summary["energy_j"] - sum(x["dynamic_energy_j"] for x in streams)) / run_s
    live_s, rows = np.zeros(len(streams)), []  # of all of the mean chip's PEs
    for chip in run.chips:
        pes = sum(each.array.pes for each in chip.npu.every_core)
        for resident, core, busy_ps in zip(
            chip.residents, chip.cores, peak_mac_ps(chip), strict=False
        ):
            live_s[resident.stream] += (
                chip.count / run.npus * core.array.pes / pes * busy_ps / PS_PER_S
            )
    for at, (stream, load) in enumerate(zip(run.streams, steady.loads, strict=True)):
        served, per_s = stream.served, load.requests_per_s
        unknown = 0 if load.is_known else np.nan
        each_per_s = ~served.failed * per_s / max(1, len(served.failed))
        rows.append(
            [
                each_per_s.sum() + unknown,
                per_s * stream.corrupted_share,
                each_per_s @ served.standalone_ps / PS_PER_S,
                streams[at]["dynamic_energy_j"] / load.span_s + common_w / len(streams),
                live_s[at] / load.span_s,
                *each_per_s @ -np.expm1(-np.outer(served.undetected_hazard, sdc_rates[at])),
            ]
        )
    return np.array(rows)


def _sdc_rates(deployment: Deployment, stream: Figures) -> list[float]:
    """Of the profiles' own hits in each case, with the ends of the interval."""
    npu, campaign = deployment.target.npu, deployment.campaign
    faults = tuple(evened(each) for each in npu.faults)
    die = draw_die(npu.model_copy(update={"faults": faults}), 0, 0)
    flaws = [each for each in die.flaws + die.other_flaws if each.total_rate]
    is_tried = "trials" in stream.get("accuracy", {}) and flaws and come_singly(flaws)
    if not (campaign and is_tried) or any(map(picks_pes, faults)):
        return [*_UNTRIED] * len(_CASES)
    sets = {"protected": deployment.protections} if deployment.protections else {}
    experiment = campaign.experiment(sets, partial(time_layers, deployment.on_one_chip))
    found = campaign.harm_of_hits(experiment, flaws)
    plain, guarded = (
        np.minimum(1, each.sdc_hazard / found[0].hits) if found[0].hits > 0 else _UNTRIED
        for each in (found[0], found[-1])
    )
    is_fitted = dies_differ(npu) and any(each.moves_work for each in deployment.protections)
    return [*plain, *(_UNTRIED if is_fitted else guarded)]


def _sdcs(
    deployment: Deployment, accuracy: Figures, bare: _Rates, own: _Rates, requests: float
) -> Figures:
    """Each hit ends as the trials' hits did, and only a corrupted request can be wrong."""
    if "trials" not in accuracy or not (deployment.target.npu.faults or "residual_fit" in accuracy):
        return {}
    # A request holds as many live sums for as long, however many chips share it.
    alone_s = (
        alone_ps(deployment.on_one_chip, deployment.model.passes(deployment.stream.batch))
        / PS_PER_S
    )
    figures, standing = dict[str, Any](), _share(bare.sdcs_per_s, bare).reshape(len(_CASES), -1)
    cases = zip(_CASES, ("unprotected_fit", "residual_fit"), (bare, own), standing, strict=True)
    for case, fit, rates, shares in cases:
        corrupted = _share(rates.corrupted_per_s, rates)
        is_untried, shares = np.isnan(shares[0]) and corrupted, np.fmin(shares, corrupted)
        fits = np.array([accuracy.get(fit, 0), *accuracy.get(f"{fit}_interval", (0, 0))])
        shares += (1 - shares) * -np.expm1(-fits * alone_s / FIT_SECONDS)
        if (
            deployment.target.npu.has_fit_beyond_array
        ):  # whose upsets only the safety report follows
            is_untried, shares[2] = True, 1
        mean, *ends = map(_or_none, (requests * shares).tolist())
        mean = None if is_untried else mean
        figures |= {f"sdc_per_day_{case}": mean, f"sdc_per_day_{case}_interval": ends}
    return figures


def _costs(own: list[_Rates], bare: list[_Rates], npus: int, is_saturated: bool) -> Figures:
    """Where arrivals set the throughput, more chips would serve no more."""
    (stp, power_w), (bare_stp, bare_w) = (
        (sum(x.stp for x in each), sum(x.power_w for x in each)) for each in (own, bare)
    )
    if not (stp and bare_stp):
        return {}
    slowdown = bare_stp / stp
    return {
        "throughput_cost": 1 - 1 / slowdown,
        "extra_npus": npus * (slowdown - 1) if is_saturated else None,
        "energy_overhead": power_w / bare_w * slowdown - 1,
    }
