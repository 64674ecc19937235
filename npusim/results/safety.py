"""Each part's soft-error rate by what comes of it, and ISO 26262's metrics for the chip."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from npusim.hardware.codes import WordOdds, code_of
from npusim.hardware.memories import Memory
from npusim.hardware.npu import Npu
from npusim.results.asil import level_met
from npusim.results.exposure import Place
from npusim.results.harm import HARMLESS, Harm, Reach, Row, harm_of

FIT_SECONDS = 3600e9
"""One FIT is one event in this time."""
_MEGABIT = 1e6
_FITS = ("prevented", "stopped", "residual", "noticed", "latent", "failed_request", "untried")
_NEGLIGIBLE_FIT = 1e-6
_OF_A_CORE = ("array", "vector", "buffer")
_NAMES = {
    "array": "the array",
    "vector": "the vector engine",
    "buffer": "the buffer",
    "dram": "DRAM",
}


class Tenancy(NamedTuple):
    """What one stream's load leaves exposed, and what its trials found."""

    name: str
    mean: Mapping[Place, float]
    """Over time: bits of a memory, or the share of an engine."""
    harm: Sequence[Row]
    requests_per_s: float
    request_s: float
    """How long one takes to compute."""
    batch: int = 1
    """Samples in a request."""
    batched: float = 1
    """Requests in a pass, on average."""
    is_known: bool = True
    """Its load. If not, it may expose anything."""


@dataclass
class SafetyAnalysis:
    npu: Npu
    tenancies: Sequence[Tenancy]
    unbounded_bytes: Mapping[str, float]
    """What each memory holds beyond its stated size, where that is unlimited."""
    scrub_s: Mapping[str, float]
    """The period that each memory's scrub achieved."""
    npus: int = 1
    """The chips that have work. All other amounts are their sums."""
    cores: Sequence["SafetyAnalysis"] = ()
    """Each with its own streams. They have the engines and buffers, and the chip has the rest."""

    def rows(self) -> list[Row]:
        """For each part, a row for each thing that it holds, and one for what is idle.

        An engine in use is safety-related as a whole, and a memory by the cells that are live.
        """
        rows = [row for each in self.cores for row in each.rows()]
        for part, total_fit in self._part_fits().items():
            own = [
                self._row(each, place, weights)
                for each in self.tenancies
                for place, weights in _by_contents(each.mean, part).items()
            ]
            idle = {"part": part, "stream": "", "holds": "nothing in use"}
            idle_fit = max(0, total_fit - sum(x["fit"] for x in own))
            is_related = bool(own) and part not in self.npu.memories
            sums = {} if all(x.is_known for x in self.tenancies) else _anything_of(idle_fit)
            rows += [*own, _finished(idle, idle_fit, sums, is_related)]
        if self.cores or self.npu.core_name:
            return [{"core": self.npu.core_name or ""} | row for row in rows]
        return rows

    def unknown(self, rows: Sequence[Row], uses_links: bool) -> dict[str, str]:
        """What a verdict would need and the figures lack, each with the reason."""
        found = {}
        unrated = sorted(name for each in (self, *self.cores) for name in each._unrated())
        if unrated := unrated + ["the links between chips"] * uses_links:
            found["rates"] = f"A part in use has no `fit`: {', '.join(unrated)}."
        if not any(each.mean for each in self.tenancies):
            found["load"] = "No stream sends a request."
        if self.npu.faults:
            found["standing_faults"] = (
                "The chip has standing faults, and the metrics count only a healthy chip's upsets."
            )
        if _is_lower_bound(rows):
            found["lasting_upsets"] = (
                "Upsets in weights meet more samples than they were tried on, so the residual FIT "
                "is a lower bound: raise `samples` and `lasting_samples`, or reload the weights "
                "sooner, by a `scrub` or a shorter `uptime`."
            )
        found["latent_faults"] = (
            "The safety mechanisms have no failure rates of their own, so the LFM is not assessed."
        )
        return found

    def _has(self, part: str) -> bool:
        return not self.cores if part in _OF_A_CORE else not self.npu.core_name

    def _unrated(self) -> list[str]:
        """Of the parts in use."""
        in_use = {place.part for each in self.tenancies for place in each.mean}
        of_core = f" of core {self.npu.core_name}" if self.npu.core_name else ""
        unrated = filter(self._has, in_use - self._part_fits().keys())
        return [_NAMES.get(each, each) + of_core for each in unrated]

    def _part_fits(self) -> dict[str, float]:
        fits = {"array": self.npu.fit, "vector": self.npu.vector.fit}
        fits = {part: fit and self.npus * fit for part, fit in fits.items()}
        for site, memory in self.npu.memories.items():
            stated_bytes = getattr(memory, "total_bytes", 0) or getattr(memory, "capacity", 0) or 0
            size_bytes = self.npus * stated_bytes * memory.built_per_stated
            size_bytes += self.unbounded_bytes.get(site, 0) * memory.cells_per_bit
            fits[site] = memory.fit and memory.fit * 8 * size_bytes / _MEGABIT
        return {part: fit for part, fit in fits.items() if fit and self._has(part)}

    def _row(self, tenancy: Tenancy, place: Place, weights: Mapping[str, float]) -> Row:
        memory, amount = self.npu.memories.get(place.part), sum(weights.values())
        engine_fit = self.npu.fit if place.part == "array" else self.npu.vector.fit
        fit = amount * ((memory.fit or 0) / _MEGABIT if memory else engine_fit or 0)
        sums: dict[str, Any] = defaultdict(float)
        reach = self._reach(tenancy, place)
        for bits, share in enumerate(memory.bursts if memory else [1], 1):
            rows = [
                x for x in tenancy.harm if (x["site"], x["lasts"]) == (place.holds, place.lasts)
            ]
            width = max((x["bits"] for x in rows if x["bits"] <= bits), default=1)
            tried = [x for x in rows if x["bits"] == width]
            harm = harm_of(tried, weights, reach)
            if place.holds == "check" and tenancy.harm and not rows:  # no value passes through it
                harm = HARMLESS
            odds = self._past_ecc(memory, place, bits) if memory else WordOdds(0, 1, 0)
            for name, each in self._outcomes(place, odds, harm).items():
                sums[name] = sums[name] + fit * share * reach.odds_of_any * each
        sums |= {} if tenancy.is_known else _anything_of(fit)
        keys = {"part": place.part, "stream": tenancy.name, "holds": _words(place)}
        return _finished(keys, fit * (memory.cells_per_bit if memory else 1), sums)

    def _reach(self, tenancy: Tenancy, place: Place) -> Reach:
        """Of an upset that gets past ECC. A scrub that goes by the same code misses it too."""
        if place.is_resting and (per_s := tenancy.requests_per_s):
            is_reloaded = not self.npu.memories[place.part].ecc
            stays_s = self._stays_s(place) if is_reloaded else self.npu.uptime
            return Reach(tenancy.batch, tenancy.request_s * per_s, stays_s * per_s)
        is_shared = place.holds == "weights"
        return Reach(round(tenancy.batch * tenancy.batched) if is_shared else 1)

    def _stays_s(self, place: Place) -> float:
        """How long an upset that a scrub would find can stay in weights that rest."""
        if not place.is_resting:
            return 0.0
        return min(self.npu.uptime, self.scrub_s.get(place.part, np.inf))

    def _past_ecc(self, memory: Memory, place: Place, bits: int) -> WordOdds:
        """A word that has one upset already, or two, can't correct another."""
        code = code_of(memory.ecc)
        corrected, silent, detected = code.upset_odds(bits)
        earlier = (memory.fit or 0) * code.cells / _MEGABIT * self._stays_s(place) / FIT_SECONDS
        two = min(1, earlier**2 / 6)
        one = min(1 - two, earlier / 2)
        return WordOdds(
            corrected * (1 - one - two), silent + corrected * two, detected + corrected * one
        )

    def _outcomes(self, place: Place, odds: WordOdds, harm: Harm) -> dict[str, Any]:
        """An upset in DRAM or flash is in the only copy, so no refetch cures it."""
        refetched = odds.detected * (place.part == "buffer" and place.holds != "activations")
        fatal, is_scrubbed = odds.detected - refetched, self._stays_s(place) < self.npu.uptime
        latent, wrong = odds.corrected * (not is_scrubbed), harm.interval("wrong")
        return {
            "prevented": (odds.corrected + refetched) * harm.harmful
            + odds.silent * (harm.harmful - harm.lost),
            "stopped": fatal * harm.harmful + odds.silent * (harm.lost - harm.wrong),
            "failed_request": fatal + odds.silent * harm.failed,
            "residual": odds.silent * harm.wrong,
            "residual_interval": odds.silent * wrong,
            "untried": odds.silent * (wrong - harm.sampling_interval("wrong"))[1],
            "noticed": odds.silent * (harm.wrong - harm.silent),
            "latent": latent * harm.harmful,
            "latent_interval": latent * harm.interval("harmful"),
            "wrong_answers": odds.silent * harm.wrong_answers,
        }


def _anything_of(fit: float) -> dict[str, Any]:
    return {"residual_interval": (0, fit), "wrong_answers": np.nan}


def _by_contents(mean: Mapping[Place, float], part: str) -> dict[Place, dict[str, float]]:
    found: dict[Place, dict[str, float]] = defaultdict(dict)
    for place, amount in mean.items():
        if place.part == part:
            found[place._replace(layer="")][place.layer] = amount
    return found


def _words(place: Place) -> str:
    if (place.part, place.holds) == ("buffer", "weights"):
        return "kept weights" if place.lasts else "fetched weights"
    if (place.part, place.holds) == ("vector", "activations"):
        return "layers' results"
    others = {"kv": "KV cache", "sums": "partial sums", "vote": "votes", "check": "checks"}
    return others.get(place.holds, place.holds)


def _finished(keys: Row, fit: float, sums: Mapping[str, Any], is_related: bool = True) -> Row:
    row = keys | {"fit": float(fit), "safety_related_fit": float(fit) * is_related}
    row |= {f"{name}_fit": float(sums.get(name, 0)) for name in _FITS}
    for name in ("residual", "latent"):
        row[f"{name}_fit_low"], row[f"{name}_fit_high"] = map(
            float, sums.get(f"{name}_interval", (0, 0))
        )
    return _with_shares(row | {"wrong_answers": float(sums.get("wrong_answers", 0))})


def _with_shares(row: Row) -> Row:
    fit = row["fit"] or 1
    detected, residual = (
        (row["prevented_fit"] + row["stopped_fit"]) / fit,
        row["residual_fit"] / fit,
    )
    shares = {"safe": 1 - detected - residual, "detected": detected, "residual": residual}
    return row | {f"{name}_share": share for name, share in shares.items()}


def added_up(rows: Sequence[Row]) -> Row:
    """Intervals add end to end, which keeps the sum's confidence at least as high."""
    keys = [key for key in rows[0] if "fit" in key or key == "wrong_answers"]
    return _with_shares({key: sum(row[key] for row in rows) for key in keys})


def _is_lower_bound(rows: Sequence[Row]) -> bool:
    return bool(sum(row["untried_fit"] for row in rows) > _NEGLIGIBLE_FIT)


def safety_summary(rows: Sequence[Row], unknown: Mapping[str, str], is_measured: bool) -> Row:
    """The residual FIT includes upsets that pile up in one word, so it is the PMHF as well."""
    chip = _summed_up(added_up(rows))
    residual, (low, high) = chip["residual_fit"], chip["residual_fit_interval"]
    related, live = chip["safety_related_fit"] or 1, sum(x["fit"] for x in rows if x["stream"]) or 1
    worst = max(rows, key=lambda row: row["residual_fit"])
    parts = {row["part"]: None for row in rows}
    safety = chip | {
        "spfm": 1 - residual / related,
        "spfm_interval": [max(0, 1 - high / related), 1 - low / related],
        "spfm_in_use": 1 - residual / live,
        "lfm": None,
        "lfm_interval": None,
        "pmhf_fit": residual,
        "pmhf_fit_interval": [low, high],
        "is_measured": is_measured,
        "is_lower_bound": _is_lower_bound(rows),
        "unknown": dict(unknown),
    }
    return safety | {
        "asil_targets_met": level_met(safety),
        "dominant": f"{worst['part']}: {worst['holds']} of {worst['stream']}" if residual else None,
        "dominant_share": worst["residual_fit"] / residual if residual else None,
        "parts": {
            x: _summed_up(added_up([row for row in rows if row["part"] == x])) for x in parts
        },
    }


def _summed_up(row: Row) -> Row:
    """A table has a column for each end of an interval, and a summary has the pair."""
    figures = row | ({"wrong_answers": None} if np.isnan(row["wrong_answers"]) else {})
    for name in ("residual_fit", "latent_fit"):
        figures[f"{name}_interval"] = [figures.pop(f"{name}_low"), figures.pop(f"{name}_high")]
    return figures
