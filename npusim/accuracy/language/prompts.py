"""Prompts and their right answers: SQuAD's format, GSM8K's, or plain lines. Imports no torch."""

import json
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from npusim.errors import InputError
from npusim.storage import read_text

MAX_PROMPT_FILE_BYTES = 100_000_000

READING_TEMPLATE = "{context}\n\nQuestion: {question}"
_NUMBER = re.compile(r"(?<![\w.])-?\d+(?:,\d{3})*(?:\.\d+)?")
_FIELD = re.compile(r"\{(context|question)\}")


class Prompt(NamedTuple):
    question: str
    context: str = ""
    references: tuple[str, ...] = ()
    """Right answers. With none, the fault-free text is the only right one."""
    is_numeric: bool = False

    def text(self, template: str | None, is_chat: bool) -> str:
        if template is None:
            template = READING_TEMPLATE if self.context else "{question}"
            template += "\nAnswer:" if self.references and not is_chat else ""
        return _FIELD.sub(lambda field: getattr(self, field[1]), template)

    def is_answered_by(self, text: str) -> bool:
        """Whether the text holds a reference: as whole words, or as its last number."""
        if self.is_numeric:
            return _numbers(text)[-1:] == _numbers(self.references[0])
        return any(_words(reference) in _words(text) for reference in self.references)


def _words(text: str) -> str:
    """SQuAD's normal form, without case, marks or articles, and with a space at each end."""
    words = re.findall(r"\d+(?:\.\d+)+|\w+", re.sub(r"(?<=\d),(?=\d{3})", "", text.casefold()))
    return f" {' '.join([w for w in words if w not in ('a', 'an', 'the')] or words)} "


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)]


def read_prompts(path: Path) -> list[Prompt]:
    text = read_text(path, MAX_PROMPT_FILE_BYTES)
    if path.suffix.lower() in (".json", ".jsonl") or text.lstrip().startswith('{"'):
        prompts = [each for line, value in _values(text, path) for each in _read(value, path, line)]
    else:
        prompts = [Prompt(line.strip()) for line in text.splitlines() if line.strip()]
    if not prompts:
        raise InputError("it holds no prompt that can be answered", path)
    return prompts


def _values(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line, whether the file has one or one on every line."""
    decoder, start, line = json.JSONDecoder(), re.compile(r"\S"), 1
    position = counted = 0
    while found := start.search(text, position):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        try:
            value, position = decoder.raw_decode(text, found.start())
        except json.JSONDecodeError as error:
            raise InputError(f"bad JSON: {error.msg}", path, error.lineno) from None
        except RecursionError:
            raise InputError("bad JSON: nesting is past the limit", path, line) from None
        yield line, value


def _read(value: Any, path: Path, line: int) -> list[Prompt]:
    try:
        records = value.get("data", [value]) if isinstance(value, dict) else value
        if not isinstance(records, list):
            raise TypeError
        return [prompt for record in records for prompt in _of_record(record)]
    except KeyError as error:
        raise InputError(f"a prompt has no {error}", path, line) from None
    except (TypeError, AttributeError):
        cause = "expected SQuAD's format, or records with a `question` and an `answer`"
        raise InputError(cause, path, line) from None


def _of_record(record: Any) -> Iterator[Prompt]:
    if isinstance(record, str):
        yield Prompt(record.strip())
    elif "paragraphs" in record:
        for paragraph in record["paragraphs"]:
            for asked in paragraph["qas"]:
                yield from _of_record({**asked, "context": paragraph["context"]})
    else:
        question, context = record["question"].strip(), record.get("context", "").strip()
        if "answers" in record:
            answers = record["answers"]  # a list in SQuAD's files, and columns in the hub's
            texts = answers["text"] if isinstance(answers, dict) else [a["text"] for a in answers]
            references = tuple(text.strip() for text in texts if text.strip())
            if references:  # SQuAD 2.0 also has questions with no answer
                yield Prompt(question, context, references)
        elif "answer" in record:
            answer = str(record["answer"]).rpartition("####")[2].strip()
            yield Prompt(question, context, (answer,), bool(_NUMBER.fullmatch(answer)))
        else:
            yield Prompt(question, context)
