"""The demo's documents, and a tokenizer trained on them."""

import hashlib
import json
import os
import re
from pathlib import Path

from otptorch.tree.exits import SpecError

VOCABULARY = 1024
SIZE_LIMIT = 64 << 20
_LEAST_CHARACTERS = 2000
# Text is cut into documents of about this length, and into enough of them to give each rank some.
_DOCUMENT_CHARACTERS, _LEAST_DOCUMENTS = 1000, 256
# The tokenizer is trained on so many documents at most.
_TOKENIZER_SAMPLE = 2000
_BOS, _EOS = "<s>", "</s>"


def read_texts(path: Path) -> list[str]:
    """A text file's contents, or the "text" field of each line of a JSON Lines file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise SpecError(f"Cannot read {path} ({error.strerror}). Name a text or JSON Lines file.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise SpecError(f"{path} is not UTF-8 text. Save it as UTF-8, uncompressed.")
    if len(text) > SIZE_LIMIT:
        raise SpecError(f"{path} is over the demo's limit of {SIZE_LIMIT >> 20} MiB. Use a part of it.")
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    return [_text_of(line, number, path) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _text_of(line: str, number: int, path: Path) -> str:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        record = None
    if not isinstance(record, dict) or not isinstance(record.get("text"), str):
        raise SpecError(
            f'Line {number} of {path} is not a JSON object with a "text" string. Write {{"text": "..."}}.'
        )
    # JSON can spell a lone surrogate, which is not valid in UTF-8.
    return str(record["text"]).encode(errors="replace").decode()


def _python_manual() -> list[str]:
    from pydoc_data.topics import topics

    return list(dict.fromkeys(topics.values()))


def documents(data: Path | None) -> list[str]:
    """The text in `data`, or else the topics of Python's own manual, cut into documents and shuffled."""
    texts = [text.strip() for text in (read_texts(data) if data else _python_manual())]
    total = sum(map(len, texts))
    if total < _LEAST_CHARACTERS:
        raise SpecError(
            f"{data} has {total} characters of text. The demo needs at least {_LEAST_CHARACTERS}."
        )
    size = min(_DOCUMENT_CHARACTERS, total // _LEAST_DOCUMENTS)
    # A piece runs on to the end of its last word, unless that word is very long.
    pattern = re.compile(rf".{{1,{size}}}\S{{0,20}}", re.DOTALL)
    pieces = (piece.strip() for text in texts for piece in pattern.findall(text))
    # In an order that depends on nothing but the text, and gives every replica a bit of everything.
    return sorted(filter(None, pieces), key=lambda piece: hashlib.sha256(piece.encode()).digest())


def prepare(root: Path, data: Path | None) -> Path:
    """The folder with corpus.json and the tokenizer. It is named after the text, so a rerun finds it."""
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    pieces = documents(data)
    corpus = json.dumps(pieces)
    folder = root / f"corpus-{hashlib.sha256(corpus.encode()).hexdigest()[:12]}"
    if folder.exists():
        return folder
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[_BOS, _EOS], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(pieces[:_TOKENIZER_SAMPLE], trainer)
    partial = folder.with_suffix(f".{os.getpid()}")  # The folder gets its name only once it is whole.
    try:
        partial.mkdir(parents=True, exist_ok=True)
        (partial / "corpus.json").write_text(corpus)
        (partial / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        (partial / "tokenizer_config.json").write_text(json.dumps({"bos_token": _BOS, "eos_token": _EOS}))
        partial.rename(folder)
    except OSError as error:
        raise SpecError(f"Cannot write to {root} ({error.strerror}). Choose another run folder.") from None
    return folder
