import json

import pytest

from npusim.accuracy.data.prompts import Prompt, read_prompts
from npusim.base.errors import InputError


def test_the_reference_sets_are_read_whole(shared_data):
    reading = read_prompts(shared_data / "prompts" / "xquad.en.json")
    maths = read_prompts(shared_data / "prompts" / "gsm8k-test.jsonl")
    assert (len(reading), reading[0].references) == (1190, ("308",))
    assert (len(maths), maths[0].references) == (1319, ("18",))
    assert all(prompt.is_numeric for prompt in maths)


def test_every_layout_gives_the_same_prompt(tmp_path):
    asked = {"question": "Who?", "answers": [{"text": "Ada"}]}
    unanswerable = {"question": "Why?", "answers": []}
    flat = {"context": "It was Ada.", "question": "Who?", "answers": {"text": ["Ada"]}}
    texts = [
        json.dumps(
            {"data": [{"paragraphs": [{"context": "It was Ada.", "qas": [asked, unanswerable]}]}]}
        ),
        json.dumps([flat], indent=2),
        "\ufeff\r\n" + json.dumps(flat) + "\r\n\r\n",
    ]
    for text in texts:
        (tmp_path / "P.JSON").write_text(text, encoding="utf-8")
        assert read_prompts(tmp_path / "P.JSON") == [Prompt("Who?", "It was Ada.", ("Ada",))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", 'My prompts\nID;Question;Answer\n1;"Who; or what?";Ada\n'),
        ("p.txt", '[\n {"Question": "Who; or what?", "Answer": "Ada", "context": null}]'),
        ("p.csv", "Prompts\nPrompt,Answers\n# from the wiki\nWho; or what?,Ada\n"),
        ("p.csv", "question,answers\nWho; or what?,['Ada']\nWhy?,[]\n"),
        ("p.txt", "question\tanswer\nWho; or what?\tAda\n"),
        ("p.jsonl", '{"prompt": "Who; or what?", "ground_truth": "Ada"}'),
        ("p.jsonl", '{"question": "Who; or what?", "answers": ["Ada", ""]}'),
        (
            "p.json",
            '{"question": "Who; or what?", "answer": ["Ada"]}{"question": "?", "answers": []}',
        ),
    ],
)
def test_records_as_people_write_them(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name) == [Prompt("Who; or what?", "", ("Ada",))]


@pytest.mark.parametrize(
    ("name", "text", "questions"),
    [
        ("p.csv", 'question,answer\n"# of moons?",two\nWhy?,\n', ["# of moons?", "Why?"]),
        (
            "p.csv",
            'question\n"#1 hit?"\nWell, who?\nTotal of?\n',
            ["#1 hit?", "Well, who?", "Total of?"],
        ),
        ("p.txt", "# of moons?\r\nOne\u2028prompt\n", ["# of moons?", "One\u2028prompt"]),
        ("p.jsonl", '{"question": "Why?", "answer": null}', ["Why?"]),
    ],
)
def test_no_question_is_lost(tmp_path, name, text, questions):
    (tmp_path / name).write_text(text, "utf-8")
    assert [each.question for each in read_prompts(tmp_path / name)] == questions


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("question,answer\nWho?,Ada\n# of moons?,two\n", "line 3: .* '#' is ambiguous"),
        ("question\nWho?\n# of moons?\n", "line 3: .* '#' is ambiguous"),
        ("question,answer\nWho?,#N/A\n", "line 2: answer: '#N/A' is a spreadsheet's error"),
        ("question,prompt\nWho?,Say who\n", "line 1: .* 'question' and 'prompt' could each"),
        ("question,answer\nWho?,Ada\nanswer,question\nBo,Who?\n", "line 3: this header differs"),
        ("question,answers\nWho?,{'text': array(['Ada'])}\n", "line 2: answer: write one answer"),
    ],
)
def test_a_table_that_reads_two_ways_is_refused(tmp_path, text, cause):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "p.csv")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"question": "a"}\n{"answer": "b"}', "line 2: a prompt has no 'question'"),
        ('{"question": "a"}\n\n{oops', "line 3: bad JSON"),
        ('{"question": "a", "answer": "b", "answers": ["c"]}', "line 1: this is ambiguous"),
        ('{"question": 3}', "expected SQuAD's format"),
        ("[" * 100_000, "limit"),
        ("1" * 5000, "limit"),
        ("\n", "no prompt"),
    ],
    ids=range(7),
)
def test_bad_files_are_refused(tmp_path, text, cause):
    (tmp_path / "prompts.jsonl").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_prompts(tmp_path / "prompts.jsonl")


@pytest.mark.parametrize(
    ("reference", "is_numeric", "text", "is_right"),
    [
        ("63,519", False, "The number of teachers is 63519.", True),
        ("63,519", False, "The number is 1548.", False),
        ("the Broncos", False, "BRONCOS won", True),
        ("Zoe\u0308", False, "It was Zo\u00eb.", True),
        ("four", False, "fourteen", False),
        ("3", False, "about 3.5 metres", False),
        ("1,200", True, "6 * 200 = $1200.00", True),
        ("18", True, "18 eggs, so the answer is 36", False),
        ("-3", True, "10-3", False),
    ],
)
def test_what_counts_as_the_answer(reference, is_numeric, text, is_right):
    assert Prompt("", "", (reference,), is_numeric).is_answered_by(text) == is_right


def test_braces_in_a_prompt_stay_text():
    assert (
        Prompt("{context}?", "{x}").text("{context} {0} {question}", True) == "{x} {0} {context}?"
    )
