"""The mixes of Layerweaver's paper."""

from itertools import product

VISION = {"RN": "resnet50", "RX": "resnext50", "IC": "inception-v3", "MN": "mobilenet-v2"}
LANGUAGE = {"BB": "bert-base", "BL": "bert-large", "XL": "xlnet", "NCF": "ncf"}
PAIRS = [f"{first}+{second}" for first, second in product(VISION, LANGUAGE)]
BERT_PAIRS = [pair for pair in PAIRS if "+B" in pair]
BATCH_ON = {"memory-centric": 1, "compute-centric": 16}


def pair_study(pair: str, npu: str = "memory-centric", **keys: object) -> dict[str, object]:
    models = [(VISION | LANGUAGE)[short] for short in pair.split("+")]
    streams = [{"model": model, "batch": BATCH_ON[npu]} for model in models]
    return {"npu": npu, "streams": streams, "recorded_tasks": 0, **keys}
