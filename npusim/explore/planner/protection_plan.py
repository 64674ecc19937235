"""What `npusim.plan` returns."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from npusim.base.documents import to_yaml
from npusim.base.storage import atomic_files, write_text
from npusim.results import plan_folder
from npusim.results.folder import STUDY
from npusim.study.runner import resolved
from npusim.study.schema import Study

if TYPE_CHECKING:
    from pandas import DataFrame

    from npusim.report.style import Figure


@dataclass
class ProtectionPlan:
    study: Study
    """With the plan's protections. `npusim.run` gives the check's figures again."""
    summary: dict[str, Any]
    """`met`, the checked `figure` and its `interval`, `throughput_loss`, and the two tables."""

    @property
    def layers(self) -> "DataFrame":
        """Each layer's protection, with the harm and the loss of throughput of that layer alone."""
        import pandas as pd

        return pd.DataFrame(self.summary["layers"])

    @property
    def alternatives(self) -> "DataFrame":
        """The plan, beside each option on every layer that takes it."""
        import pandas as pd

        return pd.DataFrame(self.summary["alternatives"])

    def plot(self) -> "Figure":
        from npusim.report.pages.plan import plot_alternatives

        return plot_alternatives(self.summary)

    def save(self, folder: str | PathLike[str], force: bool = False) -> Path:
        """Writes `study.yaml`, `plan.json` and `report.html`. `force` replaces an older plan."""
        from npusim.report.pages.plan import write_plan_report

        root = Path(folder)
        plan_folder.check_destination(root, force)
        with atomic_files(root, mark=plan_folder.SUMMARY) as draft:
            plan_folder.write_summary(draft, self.summary)
            write_text(draft / STUDY, to_yaml(resolved(self.study)))
            write_plan_report(draft)
        return root

    def __repr__(self) -> str:
        from npusim.report.export.plan_text import plan_text

        return plan_text(self.summary)
