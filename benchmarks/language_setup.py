"""A language model's campaign outside a study, so that many protections can share its faults."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from pandas import DataFrame

from npusim.accuracy.campaign import Assessment, open_campaign
from npusim.accuracy.settings import Accuracy
from npusim.compiler.lowering import Lowering
from npusim.compiler.plan import Target
from npusim.compiler.protection import Protection
from npusim.engine.standalone import time_layers, workload_alone
from npusim.hardware.presets import resolve_npu
from npusim.networks.model import Group, Lengths
from npusim.networks.readers.hub.reader import LanguageModelReader
from npusim.registry import build

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = Path(__file__).parents[2] / "shared" / "data" / "prompts"


class Setup:
    def __init__(
        self,
        source: str | Path,
        data: Path,
        dtype: str = "bf16",
        new_tokens: int = 32,
        npu: dict[str, Any] | None = None,
        **accuracy: Any,
    ) -> None:
        formats = {"weights": dtype, "activations": dtype}
        chip = {"base": "memory-centric", "formats": formats, **(npu or {})}
        self.data, self.target = data, Target(resolve_npu(chip))
        self.model = LanguageModelReader().read(source, Lengths(None, new_tokens))
        settings = Accuracy(data=data, **accuracy)
        self.campaign = open_campaign(self.model, settings, [], self.target)
        workload = workload_alone(Lowering(self.model, self.target), [Group(1)])
        self.time_layers = partial(time_layers, workload)

    def prepared(self, *protections: Any) -> list[Protection]:
        built = (build("protections", each) for each in protections)
        return [each.prepare(self.model, self.target, self.campaign.model) for each in built]

    def assess(self, *protections: Any) -> Assessment:
        return self.campaign.assess(self.prepared(*protections), self.time_layers)

    def trials(self, numbers: range, **sets: list[Any]) -> Iterator[DataFrame]:
        """These trials alone, some at a time."""
        prepared = {name: self.prepared(*each) for name, each in sets.items()}
        experiment = self.campaign.experiment(prepared, self.time_layers)
        return self.campaign.model.trials(experiment, numbers)

    def compare(self, **sets: list[Any]) -> DataFrame:
        """The trials' table, with a row for each named list of protections."""
        prepared = {name: self.prepared(*each) for name, each in sets.items()}
        return self.campaign.compare(prepared, self.time_layers).tables["language_trials"]
