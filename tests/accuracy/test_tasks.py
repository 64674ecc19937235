"""Metrics against their libraries' own, tests of harm, hub models' data, and models' files."""

import json
import re
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from one_layer import FP32, small_npu
from PIL import Image
from tiny_language_models import LETTERS, save_tiny
from torch import nn
from torchmetrics import R2Score
from torchmetrics import functional as metrics

import npusim
from npusim.accuracy.statistics import jackknife
from npusim.accuracy.tasks.boxes import MeanAveragePrecision
from npusim.base.errors import InputError

RANDOM = torch.Generator().manual_seed(0)
IMAGES, TARGETS = torch.randn(24, 2, 6, 6, generator=RANDOM), torch.randn(24, 8, generator=RANDOM)
FAULTS = {"rate": 0.01, "bits": {"from": 23, "to": 26}}


def study(model, data, faults=None, protections=(), formats=FP32, stream=None, **accuracy):
    own = {"model": model, "protections": protections, "accuracy": {"data": data, **accuracy}}
    return {"npu": small_npu(faults, formats), "streams": [own | (stream or {})], "requests": 1}


def accuracy_of(*given, **keys):
    return npusim.run(study(*given, **keys)).summary["streams"][0]["accuracy"]


def network(*last):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), *(each() for each in last)).eval()


def scorer():
    return network(nn.Flatten, lambda: nn.Linear(36, 8))


def segmenter():
    return network(lambda: nn.ConvTranspose2d(4, 3, 2, 2, bias=False))


@torch.no_grad()
def test_each_metric_is_that_of_torchmetrics(tmp_path):
    scores, labels = scorer()(IMAGES), torch.arange(24) % 8
    masks = torch.randint(3, (24, 6, 6), generator=RANDOM).index_fill(1, torch.tensor(0), 255)
    pixels = segmenter()(IMAGES)
    cases = [
        (
            scorer(),
            labels,
            "top-5",
            metrics.accuracy(scores, labels, "multiclass", num_classes=8, top_k=5),
        ),
        (scorer(), TARGETS, None, metrics.mean_squared_error(scores, TARGETS)),
        (scorer(), TARGETS, R2Score(), metrics.r2_score(scores, TARGETS)),
        (
            scorer(),
            TARGETS,
            lambda x, y: (x - y).abs().mean(),
            metrics.mean_absolute_error(scores, TARGETS),
        ),
        (
            segmenter(),
            masks,
            None,
            metrics.jaccard_index(pixels, masks, "multiclass", num_classes=3, ignore_index=255),
        ),
    ]
    for module, truth, metric, expected in cases:
        found = accuracy_of(module, (IMAGES, truth), FAULTS, ["tmr"], metric=metric)
        assert found["clean"] == pytest.approx(float(expected), rel=1e-5)
        assert found["clean_interval"][0] < found["clean"] < found["clean_interval"][1]
        assert metric == "top-5" or found["unharmed_protected"] > found["unharmed_unprotected"]


def test_the_jackknife_gives_a_means_own_interval():
    from scipy import stats

    values = np.random.default_rng(0).normal(size=20)
    expected = stats.t.interval(0.95, 19, values.mean(), stats.sem(values))
    assert jackknife(np.mean, values)[1] == pytest.approx(expected)


def test_map_and_its_mistakes_by_hand():
    """A hit, a false box and a hit, on two objects: precision is 1 up to half, and then 2/3."""
    boxes = torch.tensor([[0.0, 0, 10, 10], [50, 50, 60, 60], [20, 20, 30, 30]])
    outputs = {
        "boxes": boxes[None],
        "scores": torch.tensor([[0.9, 0.8, 0.4]]),
        "labels": torch.ones(1, 3),
    }
    task, label = MeanAveragePrecision(), {"boxes": boxes[::2], "labels": [1, 1]}
    truth = task.truth(np.array([label]), outputs, {0: torch.zeros(1, 3, 64, 64)})
    assert task.value(task.records(outputs, truth)) == pytest.approx((51 + 50 * 2 / 3) / 101)
    assert task.errors(outputs, truth).tolist() == [2]


def test_the_test_of_harm_can_be_loosened_or_replaced():
    def sdc(**keys):
        return accuracy_of(scorer(), IMAGES, metric="mse", trials=300, **keys)["sdc_unprotected"]

    exact = sdc(harmful=lambda output, healthy, _: not torch.equal(output, healthy))
    assert exact >= sdc(tolerance=1e-4) > sdc() > sdc(tolerance=1000) > 0


def test_faws_the_planner_and_yield_take_a_metric_that_is_no_rate():
    die = {"rate": {"lognormal": {"median": 1e-4, "sigma": 2.5}}, "bits": {"from": 23, "to": 26}}
    given = study(scorer(), torch.cat([IMAGES] * 4), die, ["faws"], metric="mse", search_samples=16)
    summary = npusim.run(given | {"chips": 2, "accuracy_floor": 1}).summary
    own = summary["streams"][0]["accuracy"]
    assert own["unharmed_protected"] > own["unharmed_unprotected"]
    assert summary["chips"]["yield_unprotected"] == 0
    plan = {"accuracy_floor": 0.9, "options": ["tmr"], "inferences": 100}
    assert "tmr" in set(npusim.plan(given | {"plan": plan}).layers.protection)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"metric": "map"}, r"map can't be scored on the output 0, whose shape is \[8\]"),
        ({"metric": "miou"}, "a score for each class and pixel"),
        ({"metric": "wer"}, "a hub model for speech"),
        ({"metric": "f1"}, "metric"),
        ({"metric": lambda x, y: x}, "gives no number"),
        ({"metric": "top1", "tolerance": 0.1}, "right or wrong"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_any_trial(keys, cause):
    with pytest.raises(InputError, match=cause):
        accuracy_of(scorer(), IMAGES, trials=10**7, **keys)


@torch.no_grad()
def test_a_hub_model_reads_sentences_of_unequal_length_and_texts_have_a_perplexity(tmp_path):
    import transformers

    folder = save_tiny("qwen3", tmp_path / "lm")
    lines, tokenizer = (
        (folder / "prompts.txt").read_text().split(),
        transformers.AutoTokenizer.from_pretrained(folder),
    )
    tokens = [tokenizer(each, return_tensors="pt").input_ids for each in lines]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    losses = [model(each, labels=each).loss.item() for each in tokens]
    expected = np.exp(np.average(losses, weights=[each.numel() - 1 for each in tokens]))
    found = accuracy_of(
        folder, folder / "prompts.txt", metric="perplexity", stream={"seq": 8, "new_tokens": 1}
    )
    assert found["clean"] == pytest.approx(expected, rel=1e-4)

    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16, "initializer_range": 0.5}
    config = transformers.DistilBertConfig(
        vocab_size=len(LETTERS), id2label={0: "NO", 1: "YES"}, **sizes
    )
    model = transformers.DistilBertForSequenceClassification(config).eval()
    model.save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    names = [["no", "Yes"][model(each).logits.argmax()] for each in tokens]
    rows = "".join(f"{text};{name}\n" for text, name in zip(lines, names, strict=True))
    (tmp_path / "texts.csv").write_text(f"Sentence;Label\n{rows}")
    found = accuracy_of(tmp_path / "bert", tmp_path / "texts.csv", {"rate": 0.05})
    assert found["clean"] == 1 > found["unprotected"]


def test_a_detector_takes_cocos_boxes_and_has_a_safety_report(tmp_path):
    from benchmarks.any_model import small_detector

    model, processor = small_detector()
    for each in (model, processor):
        each.save_pretrained(tmp_path / "model")
    picture, images, boxes = Image.effect_noise((40, 30), 60).convert("RGB"), [], []
    for at in range(2):
        picture.rotate(90 * at).save(tmp_path / f"{at}.png")
        with torch.no_grad():
            made = model.eval()(**processor(picture.rotate(90 * at), return_tensors="pt"))
        own = processor.post_process_object_detection(made, 0, [(30, 40)])[0]
        images.append({"id": at, "file_name": f"{at}.png"})
        for (left, top, right, bottom), label in zip(
            own["boxes"].tolist(), own["labels"].tolist(), strict=True
        ):
            boxes.append(
                {
                    "image_id": at,
                    "category_id": label,
                    "bbox": [left, top, right - left, bottom - top],
                }
            )
    (tmp_path / "boxes.json").write_text(json.dumps({"images": images, "annotations": boxes}))
    found = accuracy_of(tmp_path / "model", tmp_path / "boxes.json", {"rate": 1e-3})
    assert (found["measure"], found["clean"]) == ("map", 1)
    assert found["unprotected"] < 0.5
    given = study(tmp_path / "model", tmp_path / "boxes.json", None, ["dmr"], trials=12)
    result = npusim.run(given, {"npu.fit": 10, "npu.buffer.fit": 10})
    assert result.summary["streams"][0]["accuracy"]["sdc_protected"] == 0
    assert result.has("safety")


def test_an_onnx_export_gives_its_modules_trials(tmp_path):
    module = network(
        lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), nn.Flatten, lambda: nn.Linear(72, 8)
    )
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, IMAGES[:1], tmp_path / "net.onnx", dynamo=False)
    own, exported = (
        npusim.run(study(each, IMAGES[:6], trials=150, fault_model="exp")).tables["trials"]
        for each in (module, tmp_path / "net.onnx")
    )
    assert own.clean_answer.equals(exported.clean_answer)
    assert own.wrong.mean() == pytest.approx(exported.wrong.mean(), abs=0.05)
    assert own.wrong.mean() > 0.05


def test_a_files_layer_that_takes_no_faults_is_named(tmp_path):
    module = nn.Sequential(nn.Flatten(2), nn.GRU(36, 4, batch_first=True))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, IMAGES[:1], tmp_path / "net.onnx", dynamo=False)
    with pytest.raises(InputError, match="can't be injected into /1/GRU"):
        accuracy_of(tmp_path / "net.onnx", IMAGES, FAULTS)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_quantized_onnx_file_gives_its_runtimes_outputs_and_takes_every_hit(tmp_path, form):
    from onnxruntime import InferenceSession, quantization

    feeds, paths = (
        [{"x": each[None].numpy()} for each in IMAGES],
        [tmp_path / f"{x}.onnx" for x in "ab"],
    )
    reader = SimpleNamespace(get_next=partial(next, iter(feeds), None))
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(scorer(), IMAGES[:1], paths[0], dynamo=False, input_names=["x"])
        quantization.quantize_static(
            *paths, reader, quantization.QuantFormat[form], per_channel=True
        )
    own = np.concatenate([InferenceSession(paths[1]).run(None, each)[0] for each in feeds])
    found = accuracy_of(paths[1], (IMAGES, own), {"rate": 0.1}, formats={"accumulator": "int32"})
    assert found["clean"] < 1e-5 < found["unprotected"]
    assert found["hits"] == pytest.approx(0.1 * 24 * (36 * 18 + 36 * 8), rel=0.1)


def test_a_tflite_file_gives_litert_s_answers_and_takes_hits(shared_data):
    from ai_edge_litert.interpreter import Interpreter

    path = next(each for each in sorted(shared_data.rglob("*.tflite")) if "kws" in each.name)
    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()
    (given,), (made,) = interpreter.get_input_details(), interpreter.get_output_details()
    samples = np.random.default_rng(0).normal(given["quantization"][1], 4, (8, *given["shape"][1:]))
    samples, outputs = samples.clip(-128, 127).astype(np.int8), []
    for each in samples:
        interpreter.set_tensor(given["index"], each[None])
        interpreter.invoke()
        scale, zero = made["quantization"]
        outputs.append((interpreter.get_tensor(made["index"])[0].astype(float) - zero) * scale)
    formats = {"accumulator": "int32"}
    found = accuracy_of(
        path, (samples, np.array(outputs)), {"rate": 1e-4}, formats=formats, metric="mse"
    )
    assert found["clean"] < 1e-4 < found["unprotected"]


def test_a_campaign_resumes_and_splits_over_a_cluster_with_the_same_table(tmp_path, monkeypatch):
    from distributed import Client

    from npusim.accuracy.models.scored.trials import TrialBatches

    given = study(
        segmenter(), IMAGES[:6], None, ["dmr"], trials=60, metric="miou", fast_paths=False
    )
    whole, real, pieces = npusim.run(given).tables["trials"], TrialBatches.run, []
    with Client(processes=False, n_workers=2, dashboard_address=None) as client:
        assert npusim.run(given, dask=client).tables["trials"].equals(whole)

    def rows(*own):
        pieces.append(own)
        if len(pieces) == 4:
            raise KeyboardInterrupt
        return real(*own)

    monkeypatch.setenv("NPUSIM_CACHE", str(tmp_path))
    monkeypatch.setattr("npusim.accuracy.cache._WORTH_KEEPING_S", 0)
    monkeypatch.setattr(TrialBatches, "run", rows)
    with pytest.raises(KeyboardInterrupt):
        npusim.run(given)
    assert npusim.run(given).tables["trials"].equals(whole)
    assert len(pieces) == 4 + 3


def test_the_planner_takes_a_language_model(tmp_path):
    folder = save_tiny("opt", tmp_path, num_hidden_layers=1)
    keys = {
        "trials": 40,
        "fault_model": "exp",
        "layers": ["down"],
        "stream": {"seq": 8, "new_tokens": 2},
    }
    plan = {"sdc_ceiling": 0.02, "options": ["dmr"], "inferences": 100}
    planned = npusim.plan(study(folder, folder / "prompts.txt", **keys) | {"plan": plan})
    assert planned.summary["met"]
    assert planned.layers.query("protection != 'none'").layer.tolist() == ["block.down"]


def test_a_files_uneven_padding_takes_no_faults(tmp_path):
    module, faults = nn.Conv2d(2, 1, 4, 1, "same"), {"site": "buffer", "tensors": "activations"}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, IMAGES[:1], tmp_path / "net.onnx", dynamo=False)
    found = accuracy_of(tmp_path / "net.onnx", IMAGES, faults | {"rate": 0.05})
    assert found["hits"] == pytest.approx(0.05 * 24 * 32 * (72 + 36), rel=0.05)


def test_a_safety_report_says_how_the_model_scores_with_no_fault():
    from npusim.report.sections.safety import safety_page

    given = study(scorer(), (IMAGES, TARGETS), trials=24)
    result = npusim.run(given, {"npu.fit": 10})
    error = metrics.mean_squared_error(scorer()(IMAGES), TARGETS).item()
    assert result.summary["streams"][0]["accuracy"]["clean"] == pytest.approx(error)
    assert re.search(rf"(?s)clean mse.*>{error:#.3g} \(", safety_page(result))
