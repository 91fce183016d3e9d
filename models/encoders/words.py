"""Question vectors from word vectors."""

import gzip
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hardneg.miners import InputError, question_vector
from hardneg.models.encoders.text import TextEncoder

DEFAULT_WORDS = "sentence-transformers/all-MiniLM-L6-v2"
FILE_SUFFIXES = (".txt", ".vec", ".gz")


def question_vectors(questions: Iterable[str], source: str = DEFAULT_WORDS) -> np.ndarray:
    """`source` is a GloVe or fastText text file, or a hub model, whose token embeddings are averaged per word."""
    split = [re.findall(r"\w+|[^\w\s]", question.casefold()) for question in questions]
    wanted = sorted({word for words in split for word in words})
    is_file = Path(source).is_file() or source.endswith(FILE_SUFFIXES)
    vectors = _from_file(Path(source), set(wanted)) if is_file else _from_model(source, wanted)
    zeros = np.zeros_like(next(iter(vectors.values())))
    rows = (question_vector(np.array([vectors.get(word, zeros) for word in words] or [zeros])) for words in split)
    return np.fromiter(rows, np.dtype((np.float32, 4 * len(zeros))), len(split))


def _from_model(name: str, words: list[str]) -> dict[str, np.ndarray]:
    encoder = TextEncoder(name, pooling="mean", as_published=False)
    table = encoder.model.get_input_embeddings().weight.detach().numpy()
    tokens = encoder.tokenizer(words, add_special_tokens=False)["input_ids"]
    return {word: table[ids].mean(axis=0) for word, ids in zip(words, tokens, strict=True) if ids}


def _from_file(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    """These files list frequent words first, so the first spelling of a word is the one kept."""
    vectors: dict[str, np.ndarray] = {}
    width = number = 0
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
            for line in lines:
                number += 1
                if not line.strip() or (not width and re.fullmatch(r"\d+ \d+\s*", line)):  # fastText's header
                    continue
                width = width or len(line.split()) - 1
                if (word := line.split(None, 1)[0].casefold()) not in wanted or word in vectors:
                    continue
                name, *numbers = line.rsplit(None, width)
                vector = np.array(numbers, np.float32)
                if len(vector) != width or not width or not np.isfinite(vector).all():
                    raise ValueError
                if name.casefold() == word:  # else the entry is a phrase
                    vectors[word] = vector
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    except ValueError as error:
        raise InputError(f"{path}, line {number}: expected UTF-8 text with a word and then {width} numbers.") from error
    if not vectors:
        raise InputError(f"{path} has a vector for none of the questions' words.")
    return vectors
