"""A protection plan in words."""

from typing import Any

from npusim.report.export.text import table_text
from npusim.report.safety_words import fit_range, lfm_text, share_text
from npusim.report.words import count, number, rate

MEASURES = {"accuracy": "accuracy", "sdc": "SDC rate", "fit": "residual FIT"}


def checked(row: dict[str, Any]) -> str:
    if "spfm" in row:
        bound = "at least " * row.get("is_lower_bound", False)
        return bound + fit_range(row["figure"], row["interval"])
    return rate({"figure": row["figure"], "figure_interval": row["interval"]}, "figure")


def verdict(summary: dict[str, Any]) -> str:
    memories = (
        f" For the memories it takes: {summary['memories']}." if "memories" in summary else ""
    )
    unknown = "".join(f" {each}" for each in summary.get("unknown", {}).values())
    if summary["measure"] == "fit":
        goals = [f"the ceiling of {summary['goal']:g} FIT"] if summary["goal"] else []
        goals += [f"ASIL {summary['asil']}'s targets"] if summary["asil"] else []
        return (
            f"{_outcome(summary)} {' and '.join(goals)}: residual FIT {checked(summary)}, SPFM "
            f"{share_text(summary['spfm'])} and LFM {lfm_text(summary['lfm'])}, for "
            f"{number(summary['throughput_loss'], '%')} of the throughput.{memories}{unknown}"
        )
    is_floor = summary["measure"] == "accuracy"
    goal = f"the {'floor' if is_floor else 'ceiling'} of {summary['goal'] * 100:g}%"
    return (
        f"{_outcome(summary)} {goal}: "
        f"{MEASURES[summary['measure']]} {checked(summary)} in "
        f"{count(summary['checked_inferences'], 'inference')} on samples that it wasn't planned "
        f"on, for {number(summary['throughput_loss'], '%')} of the throughput.{memories}"
        f"{unknown}"
    )


def _outcome(summary: dict[str, Any]) -> str:
    outcomes = {"yes": "meets", "no": "DOES NOT MEET", "not shown": "IS NOT SHOWN TO MEET"}
    return f"The plan {outcomes[_meets(summary['alternatives'][0])]}"


def _meets(row: dict[str, Any]) -> str:
    return "yes" if row["meets"] else "no" if row.get("misses", True) else "not shown"


def alternative_rows(summary: dict[str, Any], key: str = "alternatives") -> list[dict[str, str]]:
    """Or those of `memory_choices`: the best plan that was found under each."""
    is_of_layers = key == "alternatives"
    return [
        {
            "protection" if is_of_layers else "memories": row["protection"]
            + " everywhere" * (is_of_layers and at > 1),
            MEASURES[summary["measure"]]: checked(row),
            "meets": _meets(row),
            "throughput lost": number(row["throughput_loss"], "%"),
            "requests/s": number(row["throughput_per_s"]),
            "p99 latency": number(row["latency_p99_s"], "s"),
        }
        for at, row in enumerate(summary.get(key, ()))
    ]


def plan_text(summary: dict[str, Any]) -> str:
    layers = [{key: row[key] for key in ("layer", "protection")} for row in summary["layers"]]
    tables = layers, alternative_rows(summary), alternative_rows(summary, "memory_choices")
    return "\n\n".join([*map(table_text, filter(None, tables)), verdict(summary)])
