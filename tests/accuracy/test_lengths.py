"""With no fault, a model's score is its own library's, whatever the length or the padding."""

import json
import math

import numpy as np
import pytest
import torch
import transformers
from tiny_language_models import LETTERS, save_tiny

import npusim
from npusim.accuracy.models.pretrained import load_tokenizer

FP32 = dict.fromkeys(("weights", "activations", "accumulator"), "fp32")
TEXTS = [np.random.default_rng(n).integers(3, len(LETTERS), n).tolist() for n in (4, 9, 14)]


def run(model, data, stream=None, **accuracy):
    given = {"model": model, "formats": FP32, "accuracy": {"data": data, **accuracy}}
    return npusim.run({"streams": [given | (stream or {})], "requests": 1})


def clean(*given, **accuracy):
    return run(*given, **accuracy).summary["streams"][0]["accuracy"]["clean"]


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return save_tiny("gpt2", tmp_path_factory.mktemp("gpt2"))


@torch.no_grad()
def own_perplexity(folder, texts=TEXTS, unscored=0):
    """From the library's loss on each text by itself."""
    module, total, count = transformers.AutoModelForCausalLM.from_pretrained(folder), 0, 0
    for each in texts:
        labels = torch.tensor([[-100] * unscored + each[unscored:]])
        terms = int((labels[0, 1:] >= 0).sum())
        total += terms * float(module(torch.tensor([each]), labels=labels).loss)
        count += terms
    return math.exp(total / count)


def padded(side, rows=TEXTS, filler=0):
    ends = [(16 - len(x), 0) if side == "left" else (0, 16 - len(x)) for x in rows]
    return np.stack([np.pad(x, y, constant_values=filler) for x, y in zip(rows, ends, strict=True)])


def tokens(side):
    return {"input_ids": padded(side), "attention_mask": np.sign(padded(side))}


@pytest.mark.parametrize("family", ["gpt2", "mistral", "mamba"])
def test_padding_on_either_side_leaves_a_perplexity_as_it_is(tmp_path, family):
    folder = save_tiny(family, tmp_path)
    for side in ("left", "right"):
        found = clean(folder, tokens(side), metric="perplexity")
        assert found == pytest.approx(own_perplexity(folder), rel=1e-4)


@pytest.mark.parametrize("form", ["module", "npz", "by place", "dataset", "next tokens"])
def test_padded_texts_have_one_perplexity_in_every_form(gpt2, tmp_path, form):
    model, data = gpt2, tokens("left")
    if form == "module":
        model = transformers.AutoModelForCausalLM.from_pretrained(gpt2)
    elif form == "npz":
        positions = (data["attention_mask"].cumsum(1) - 1).clip(0)
        np.savez(tmp_path / "t.npz", **data, position_ids=positions, lengths=[4, 9, 14])
        data = str(tmp_path / "t.npz")
    elif form == "dataset":
        data = [{key: each[at] for key, each in data.items()} for at in range(3)]
    else:
        following = padded("left", [[*each[1:], -1] for each in TEXTS])
        data = (tuple(data.values()) if form == "by place" else data, following)
    assert clean(model, data, metric="perplexity") == pytest.approx(own_perplexity(gpt2), rel=1e-4)


@pytest.mark.parametrize("unscored", [0, 2])
def test_labels_may_be_the_tokens_themselves_as_transformers_takes_them(gpt2, unscored):
    labels = padded("right", [[-100] * unscored + each[unscored:] for each in TEXTS], -100)
    found = clean(gpt2, tokens("right") | {"labels": labels}, metric="perplexity")
    assert found == pytest.approx(own_perplexity(gpt2, unscored=unscored), rel=1e-4)


def test_a_mask_in_a_file_is_never_left_out(gpt2, tmp_path):
    np.savez(tmp_path / "t.npz", x=padded("left"), attention_mask=np.sign(padded("left")))
    with pytest.raises(npusim.InputError, match="'attention_mask' would be left out"):
        run(gpt2, str(tmp_path / "t.npz"), metric="perplexity")


def test_a_perplexity_is_of_the_whole_text_or_is_refused(tmp_path):
    folder, text = save_tiny("llama", tmp_path), TEXTS[2] * 4
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"model_max_length": 8}))
    letters = "".join(LETTERS[each] for each in text)
    found = clean(folder, [letters], metric="perplexity")
    assert found == pytest.approx(own_perplexity(folder, [text]), rel=1e-4)
    with pytest.raises(npusim.InputError, match="112 tokens, past the model's limit of 64"):
        run(folder, [letters * 2], metric="perplexity")


def answer_and_librarys(folder, auto, stream=None, **options):
    (folder / "one.txt").write_text("".join(LETTERS[each] for each in TEXTS[0]))
    found = run(folder, str(folder / "one.txt"), stream, **options.pop("accuracy", {}))
    module = auto.from_pretrained(folder)
    own = module.generate(torch.tensor(TEXTS[:1]), do_sample=False, **options)[0]
    own = own[1 if module.config.is_encoder_decoder else len(TEXTS[0]) :]
    return found.tables["answers"].text[0], load_tokenizer(str(folder)).decode(own)


@pytest.mark.parametrize("fast_paths", [True, False])
def test_a_chat_model_answers_to_its_end_unless_the_stream_says_how_long(tmp_path, fast_paths):
    folder, auto = save_tiny("llama", tmp_path), transformers.AutoModelForCausalLM
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "generation_config.json").write_text("{}")  # no token ends it, but only its context
    accuracy = {"fast_paths": fast_paths}
    found, own = answer_and_librarys(folder, auto, accuracy=accuracy, max_length=64)
    assert found == own and len(own.split()) == 60
    found, own = answer_and_librarys(folder, auto, {"new_tokens": 3}, max_new_tokens=3)
    assert found == own


def test_a_translation_is_whole_and_starts_with_its_language(tmp_path):
    folder = save_tiny("llama", tmp_path)  # for its tokenizer
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()}
    sizes |= {"d_model": 16, "max_position_embeddings": 40, "init_std": 0.5}
    config = transformers.MBartConfig(vocab_size=len(LETTERS), **sizes)
    transformers.MBartForConditionalGeneration(config).save_pretrained(folder)
    own = {"decoder_start_token_id": 2, "forced_bos_token_id": 7, "bad_words_ids": [[9]]}
    (folder / "generation_config.json").write_text(json.dumps(own))
    found, own = answer_and_librarys(folder, transformers.AutoModelForSeq2SeqLM, max_new_tokens=40)
    assert found == own and own.split()[0] == LETTERS[7] and len(own.split()) == 40


@pytest.mark.parametrize("frames", [20, 50])
def test_a_transcript_is_whole_even_of_a_clip_longer_than_the_window(tmp_path, frames):
    """A random Whisper, whose window is 20 frames."""
    folder = save_tiny("llama", tmp_path)  # for its tokenizer
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": x for side in ("encoder", "decoder") for key, x in sizes.items()}
    sizes |= {"max_source_positions": 10, "max_target_positions": 40, "init_std": 0.5}
    ids = {"decoder_start_token_id": 1, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2}
    config = transformers.WhisperConfig(vocab_size=len(LETTERS), d_model=16, **sizes, **ids)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(folder)
    own = ids | {"max_length": 39, "suppress_tokens": [2], "no_timestamps_token_id": 46}
    own |= {"return_timestamps": False}  # as the real ones have it
    (folder / "generation_config.json").write_text(json.dumps(own))
    audio = transformers.WhisperFeatureExtractor(hop_length=800, chunk_length=1)
    audio.save_pretrained(folder)
    wave = np.random.default_rng(0).normal(size=800 * frames).astype("f4")
    heard = audio(wave, sampling_rate=16000, truncation=False, return_tensors="pt")
    module = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    text = load_tokenizer(str(folder)).decode(
        module.generate(**heard, return_timestamps=frames > 20)[0]
    )
    assert len(text.split()) > 32 * (frames // 20)
    assert clean(folder, ([wave], [text]), {"new_tokens": 2}) == 0
