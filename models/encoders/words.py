"""Builds a vector for each question of a dialogue from the vectors of its words."""

import gzip
import logging
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from hardneg.miners import InputError, question_vector
from hardneg.models.encoders.text import TextEncoder

logger = logging.getLogger(__name__)

DEFAULT_WORDS = "sentence-transformers/all-MiniLM-L6-v2"
FILE_SUFFIXES = (".txt", ".vec", ".gz")
WORD_OR_PUNCTUATION = re.compile(r"\w+|[^\w\s]")
FASTTEXT_HEADER = re.compile(r"\d+ \d+\s*")  # the number of words, and their dimensions
VECTORS_PER_QUESTION = 4  # how many word-sized parts `question_vector` joins


def question_vectors(questions: Iterable[str], source: str = DEFAULT_WORDS) -> np.ndarray:
    """Return the `question_vector` of each question. Case is ignored, and an unknown word counts as zeros.

    Args:
        questions: Q texts.
        source: Where the D-dimensional word vectors come from. It is a GloVe or fastText text file, which may be
            gzipped, or a text model, whose token embeddings are averaged for each word.

    Returns:
        [Q, 4·D] vectors, as float32.

    Raises:
        InputError: If the source cannot be read, or is a file that has none of the questions' words.
    """
    tokenized = [WORD_OR_PUNCTUATION.findall(question.casefold()) for question in questions]
    vocabulary = sorted({word for words in tokenized for word in words})
    logger.info("Looking up the vectors of %d words in %s", len(vocabulary), source)
    if Path(source).is_file() or source.endswith(FILE_SUFFIXES):
        vectors = _from_file(Path(source), set(vocabulary))
    else:
        vectors = _from_model(source, vocabulary)
    zeros = np.zeros_like(next(iter(vectors.values())))

    def embed(words: list[str]) -> np.ndarray:
        word_vectors = [vectors.get(word, zeros) for word in words]
        return question_vector(np.array(word_vectors or [zeros]))

    row_type = np.dtype((np.float32, VECTORS_PER_QUESTION * len(zeros)))
    return np.fromiter(map(embed, tokenized), row_type, len(tokenized))


def _from_model(name: str, words: list[str]) -> dict[str, np.ndarray]:
    """Return each word's mean token embedding, from the model's input layer."""
    encoder = TextEncoder(name, pooling="mean", as_published=False)
    token_embeddings = encoder.model.get_input_embeddings().weight.detach().numpy()
    token_ids = encoder.tokenizer(words, add_special_tokens=False)["input_ids"]
    return {word: token_embeddings[ids].mean(axis=0) for word, ids in zip(words, token_ids, strict=True) if ids}


def _from_file(path: Path, wanted: set[str]) -> dict[str, np.ndarray]:
    """Return the wanted words' vectors. These files list frequent words first, so a word's first spelling wins."""
    vectors: dict[str, np.ndarray] = {}
    dimensions = 0
    line_number = 0
    open_file = gzip.open if path.suffix == ".gz" else open
    try:
        with open_file(path, "rt", encoding="utf-8-sig") as lines:
            for line in lines:
                line_number += 1
                if not line.strip() or (not dimensions and FASTTEXT_HEADER.fullmatch(line)):
                    continue
                dimensions = dimensions or len(line.split()) - 1
                word = line.split(None, 1)[0].casefold()
                if word not in wanted or word in vectors:
                    continue
                entry, vector = _parse_line(line, dimensions)
                if entry.casefold() == word:  # otherwise the entry is a phrase that begins with the word
                    vectors[word] = vector
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    except ValueError as error:
        raise InputError(
            f"{path}, line {line_number}: expected UTF-8 text with a word and then {dimensions} numbers."
        ) from error
    if not vectors:
        raise InputError(f"{path} has a vector for none of the questions' words.")
    return vectors


def _parse_line(line: str, dimensions: int) -> tuple[str, np.ndarray]:
    """Return a line's word or phrase and its vector, or raise `ValueError`."""
    entry, *numbers = line.rsplit(None, dimensions)
    vector = np.array(numbers, np.float32)
    if len(vector) != dimensions or not dimensions or not np.isfinite(vector).all():
        raise ValueError
    return entry, vector
