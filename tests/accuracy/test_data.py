import gzip
import struct
import subprocess
import sys
from hashlib import md5

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import npusim
from npusim.accuracy.data import finding as data
from npusim.accuracy.data.finding import open_data
from npusim.accuracy.data.samples import InputForm
from npusim.accuracy.models.scored import training
from npusim.base.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 4), dtype=np.uint8)
LABELS = np.array([0, 0, 1, 1, 2, 2], np.uint8)
GREY = InputForm((1, 4, 4))


def idx(array):
    return (
        bytes([0, 0, 8, array.ndim])
        + struct.pack(f">{array.ndim}I", *array.shape)
        + array.tobytes()
    )


def assert_is_the_data(samples):
    inputs, labels = samples.load(np.arange(len(samples)))
    np.testing.assert_allclose(inputs, PIXELS[:, None] / 255, rtol=1e-6)
    assert labels.tolist() == LABELS.tolist()


def write_pictures(folder, names):
    for number, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (folder / names[label]).mkdir(exist_ok=True, parents=True)
        Image.fromarray(pixels).save(folder / names[label] / f"{number}.PNG")


@pytest.mark.parametrize(
    "arrays",
    [
        {"x": PIXELS, "y": LABELS},
        {"arr_0": PIXELS[..., None], "arr_1": np.eye(3)[LABELS]},
        {"Images": PIXELS.reshape(6, 16) / 255, "Labels": LABELS[:, None]},
        {"x_train": PIXELS[:2], "y_train": LABELS[:2], "x_test": PIXELS, "y_test": LABELS},
        {"testX": (PIXELS / 255).astype(">f4"), "testY": LABELS.astype(">i2")},
    ],
)
def test_npz_files_as_people_save_them(tmp_path, arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    opened = open_data(str(tmp_path / "data.npz"), GREY)
    assert_is_the_data(opened.test)
    assert (opened.training is not None) == ("x_train" in arrays)


def test_idx_files_packed_or_not(tmp_path):
    (tmp_path / "t10k-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(PIXELS)))
    (tmp_path / "t10k-labels.idx1-ubyte").write_bytes(idx(LABELS))
    assert_is_the_data(open_data(str(tmp_path), GREY).test)


def test_real_mnist(shared_data):
    opened = open_data(str(shared_data / "mnist"), InputForm((1, 32, 32), resizes=True))
    inputs, labels = opened.test.load(np.arange(5))
    assert (len(opened.training), len(opened.test)) == (60_000, 10_000)
    assert (inputs.shape, labels.tolist()) == ((5, 1, 32, 32), [7, 2, 1, 0, 4])


def test_folders_of_pictures_are_numbered_by_name_number_or_order(tmp_path):
    write_pictures(tmp_path / "plain", ["ant", "bee", "cat"])
    (tmp_path / "plain" / ".DS_Store").touch()
    assert_is_the_data(open_data(str(tmp_path / "plain"), GREY).test)
    named = InputForm((1, 4, 4), class_names={7: "Ant, emmet", 3: "bee", 4: "moth, bee", 5: "cat"})
    assert open_data(str(tmp_path / "plain"), named).test.load([0, 2, 4])[1].tolist() == [7, 3, 5]
    write_pictures(tmp_path / "split" / "val", ["10", "2", "3"])
    assert open_data(str(tmp_path / "split"), GREY).test.load([0, 2])[1].tolist() == [10, 2]
    assert open_data(str(tmp_path / "plain" / "ant"), GREY).test.load([0])[1] is None


def test_a_name_that_two_classes_share_is_refused(tmp_path):
    write_pictures(tmp_path, ["ant", "bee", "crane"])
    named = InputForm(class_names=dict(enumerate(["ant", "crane", "bee", "crane"])))
    with pytest.raises(InputError, match="classes 1 and 3 are all named 'crane'"):
        open_data(str(tmp_path), named)


@pytest.mark.parametrize(
    "splits",
    [["testing", "training"], ["Test_Set", "training_set"], ["val", "train", "notes"], ["train"]],
)
def test_folders_of_splits_are_never_taken_for_classes(tmp_path, splits):
    for split in splits:
        write_pictures(tmp_path / split, ["ant", "bee", "cat"])
    opened = open_data(str(tmp_path), GREY)
    assert_is_the_data(opened.test)
    assert (opened.training is not None) == (len(splits) > 1)


def test_a_class_may_be_a_train(tmp_path):
    write_pictures(tmp_path, ["bullet_train", "car", "train"])
    assert_is_the_data(open_data(str(tmp_path), GREY).test)


def test_deep_greys_and_palettes_keep_their_values(tmp_path):
    Image.fromarray(PIXELS[0].astype(np.uint16) * 257).save(tmp_path / "0.png")
    inputs = open_data(str(tmp_path), InputForm()).test.load([0])[0]
    np.testing.assert_allclose(inputs[0], PIXELS[:1] / 255, rtol=1e-6)
    Image.new("RGB", (4, 4), (255, 0, 51)).convert("P").save(tmp_path / "0.png")
    inputs = open_data(str(tmp_path), InputForm()).test.load([0])[0]
    np.testing.assert_allclose(inputs[0, :, 0, 0], [1, 0, 0.2], rtol=1e-6)


def test_a_pair_may_hold_lists_and_frames():
    assert_is_the_data(open_data((PIXELS, LABELS.tolist()), GREY).test)
    assert_is_the_data(open_data([PIXELS, LABELS], GREY).test)
    assert len(open_data([PIXELS[0], PIXELS[1]], GREY).test) == 2
    frame = pd.DataFrame(PIXELS.reshape(6, 16))
    assert_is_the_data(open_data((frame, pd.Series(LABELS)), GREY).test)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npz", {"x": np.array([{}, {}])}, "can't read it"),
        ("a.npz", {"weights": PIXELS}, "expected arrays named"),
        ("a.npz", {"x": PIXELS, "y": LABELS[:3]}, "expected 6 class numbers"),
        ("a.npz", {"x": PIXELS, "y": LABELS / 3}, "whole"),
        ("a.npz", {"x": PIXELS, "y": LABELS + np.inf}, "whole"),
        ("a.npz", {"x": PIXELS, "y": np.ones((6, 3))}, "one-hot"),
        ("a.npz", {"x": PIXELS, "y": LABELS + 2}, "a label is 4, but"),
        ("a.npz", {"x": PIXELS * np.nan}, "NaN"),
        ("a.npz", {"x": PIXELS[:, :3]}, r"shape is \[3, 4\], but the model takes \[1, 4, 4\]"),
        ("a.npz", b"text", "can't read it"),
        ("images-idx3-ubyte", idx(PIXELS)[:-1], "cut short"),
        ("images-idx3-ubyte", b"\0\0\x08\x02" + b"\xff" * 8, "limit"),
        ("a.png", b"text", "can't read it as a picture"),
    ],
)
def test_bad_data_is_refused(tmp_path, name, content, cause):
    path = tmp_path / name
    path.write_bytes(content) if isinstance(content, bytes) else np.savez(path, **content)
    stream = {
        "model": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 3)),
        "reader": {"kind": "torch", "inputs": [1, 1, 4, 4]},
        "accuracy": {"data": tmp_path if name == "a.png" else path},
    }
    with pytest.raises(InputError, match=cause):
        npusim.run({"streams": [stream], "requests": 1})


def test_a_failed_download_says_what_to_do(tmp_path, monkeypatch):
    def unreachable(*_):
        raise ConnectionError

    monkeypatch.setenv("NPUSIM_CACHE", str(tmp_path))
    monkeypatch.setattr("pooch.retrieve", unreachable)
    with pytest.raises(InputError, match=r"can't download mnist.*a folder that holds its IDX"):
        data.open_data("mnist", GREY)


def test_a_built_in_model_trains_once_and_again_after_its_cache_is_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("NPUSIM_CACHE", str(tmp_path))
    monkeypatch.setitem(
        training.RECIPES, "digits-cnn", training.RECIPES["digits-cnn"]._replace(epochs=1)
    )
    samples, random_state = open_data("digits", InputForm()).training, torch.get_rng_state()
    first = training.trained("digits-cnn", samples).state_dict()
    assert torch.equal(torch.get_rng_state(), random_state)
    with monkeypatch.context() as patch:
        patch.setattr(training, "_trained_weights", lambda *_: pytest.fail("trained again"))
        torch.testing.assert_close(training.trained("digits-cnn", samples).state_dict(), first)
    (saved,) = tmp_path.glob("models/*.weights")
    whole = saved.read_bytes()
    for damaged in (whole[:100], whole[:-400] + bytes(400)):
        saved.write_bytes(damaged)
        torch.testing.assert_close(training.trained("digits-cnn", samples).state_dict(), first)
        assert saved.read_bytes() == whole


def test_damaged_data_is_downloaded_again(tmp_path, monkeypatch, local_server):
    served = tmp_path / "served"
    served.mkdir()
    for name in data._IDX_FILES:
        values = PIXELS if "images" in name else LABELS.astype("u1")
        header = bytes([0, 0, 8, values.ndim]) + np.array(values.shape, ">u4").tobytes()
        (served / name).write_bytes(gzip.compress(header + values.tobytes()))
    sums = " ".join(md5((served / name).read_bytes()).hexdigest() for name in data._IDX_FILES)
    monkeypatch.setitem(data._DOWNLOADS, "mnist", (local_server(served).address + "/", sums))
    monkeypatch.setenv("NPUSIM_CACHE", str(tmp_path / "cache"))
    assert_is_the_data(open_data("mnist", GREY).test)
    for file in (tmp_path / "cache" / "data" / "mnist").iterdir():
        file.write_bytes(file.read_bytes()[:20])
    assert_is_the_data(open_data("mnist", GREY).test)


def test_timing_needs_no_torch_and_accuracy_names_its_extra():
    script = """
import sys
sys.modules["torch"] = None
import npusim
study = {"npu": {"base": "faws-gpu", "faults": {"rate": 0.1}}, "requests": 1}
study["streams"] = [{"model": "mnist32-cnn", "protections": ["faws", "retire"]}]
assert npusim.run(study).summary["streams"][0]["completed"] == 1
try:
    npusim.run(study, {"streams.0.accuracy": {}})
except npusim.InputError as error:
    print(error)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "'accuracy' extra" in ran.stdout


@pytest.mark.parametrize("family", ["ResNet", "ViT"])
def test_a_transformers_folder_takes_faults_in_every_layer(tmp_path, family):
    import transformers

    sizes = {
        "ResNet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]},
        "ViT": {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
        | {"intermediate_size": 8, "image_size": 32},
    }[family]
    config = getattr(transformers, f"{family}Config")(id2label={0: "c", 1: "b", 2: "a"}, **sizes)
    getattr(transformers, f"{family}ForImageClassification")(config).save_pretrained(tmp_path / "m")
    side = sizes.get("image_size", 224)
    transformers.ViTImageProcessorPil(size={"height": side, "width": side}).save_pretrained(
        tmp_path / "m"
    )
    write_pictures(tmp_path / "data", ["a", "b", "c"])
    stream = {"model": tmp_path / "m", "accuracy": {"data": tmp_path / "data"}}
    npu = {"base": "faws-gpu", "faults": {"rate": 0.02, "bits": 0}}
    figures = npusim.run({"npu": npu, "streams": [stream], "requests": 1}).summary["streams"][0]
    expected = 6 * figures["expected_hits_per_request"]
    assert figures["accuracy"]["hits"] == pytest.approx(expected, abs=4 * expected**0.5)


@pytest.mark.hub
def test_resnet50_from_the_hub_knows_a_palace(tmp_path):
    from sklearn.datasets import load_sample_image

    (tmp_path / "palace").mkdir()
    Image.fromarray(load_sample_image("china.jpg")).save(tmp_path / "palace" / "0.png")
    stream = {"model": "microsoft/resnet-50", "accuracy": {"data": tmp_path}}
    npu = {"base": "tpu-v3", "faults": {"rate": 1e-7, "bits": 30}}
    figures = npusim.run({"npu": npu, "streams": [stream], "requests": 1}).summary["streams"][0]
    assert (figures["accuracy"]["clean"], figures["accuracy"]["unprotected"]) == (1, 0)
