"""Named entities with an uncertainty each, and a second opinion on doubtful ones (LinkNER)."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from scipy.special import entr, softmax

from bayes_uq.api.loading import generator_for, keep_compiled_programs
from bayes_uq.applications.arrays import number_labels
from bayes_uq.applications.files import collection
from bayes_uq.applications.heads import Head, fit_head
from bayes_uq.devices.precision import choose_dtype
from bayes_uq.errors import InputError
from bayes_uq.generation.generator import Query, Reply
from bayes_uq.generation.options import Options
from bayes_uq.generation.requests import member_likelihoods
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.encoder_batches import compile_encoder
from bayes_uq.models.encoder_families import load_encoder
from bayes_uq.models.tokenizer import Encoding, load_tokenizer
from bayes_uq.records.frames import Records
from bayes_uq.records.rows import Row, Rows, list_value, locate
from bayes_uq.scoring.replies import clean
from bayes_uq.scoring.templates import check_templates, filled
from bayes_uq.scoring.text import words

DEFAULT_TAGGER = "dslim/bert-base-NER"
NONE = "none"
_TAG, _TOKEN = re.compile(r"O|[BI]-.+"), re.compile(r"\w+|[^\w\s]")
_CHUNK = 1024  # sentences


class Tagger:
    """Call it on sentences to get each one's `tokens` and `entities`.

    A sentence is a text, or a mapping with a `text` or its `tokens`.

    Args:
        model: A token classifier with BIO labels or, given `train`, any encoder.
        train: Rows of `tokens` and their BIO `tags`. A new head learns them, on frozen features.

    Attributes:
        types: The kinds of entity that it finds.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_TAGGER,
        train: Rows | None = None,
        *,
        dtype: str | None = None,
        seed: int = 0,
    ) -> None:
        examples = None if train is None else _sentences(collection(train), tagged=True)
        keep_compiled_programs()
        checkpoint, key = open_checkpoint(model), jax.random.key(seed)
        new: dict[str, Any] = {}
        if examples is not None:  # a head that is the identity gives each token's features
            width = checkpoint.config.get("hidden_size") or checkpoint.config.get("dim")
            new = {"num_labels": width, "key": key}
        encoder: Any = load_encoder(checkpoint, head="token", dtype=choose_dtype(dtype), **new)
        if new:
            encoder.head.kernel[...] = jnp.eye(new["num_labels"])
        self._run, self._most = compile_encoder(encoder), encoder.max_length
        tokenizer = load_tokenizer(checkpoint)
        blank = tokenizer.encode_plain(" .")  # for a word that the tokeniser drops
        self._pieces = cache(lambda word: tokenizer.encode_plain(f" {word}") or blank)
        self._ends = tokenizer.encode_texts([""])[0].ids
        self._head: Head | None = None
        self._tags = list(encoder.labels)
        if examples is not None:
            self._tags, targets = number_labels([t for _, row in examples for t in row["tags"]])
            if len(self._tags) < 2:
                raise InputError("The training rows have only one tag. Mark some entities.")
            features = np.concatenate(list(self._outputs(examples)))
            self._head = fit_head(features, targets, len(self._tags), key=key)
        if odd := [tag for tag in self._tags if not _TAG.fullmatch(tag)]:
            raise InputError(
                f"{model} has the label {odd[0]!r}, which is no BIO tag. Give `train`."
            )
        self.types = sorted({tag[2:] for tag in self._tags} - {""})

    def __call__(self, sentences: Rows) -> Records:
        """Each entity has `start` and `end`, in tokens, `text`, `type`, `doubt` and `entropy`."""
        located = _sentences(sentences, tagged=False)
        rows, records = (row for _, row in located), Records()
        for outputs in self._outputs(located):
            head = self._head if len(outputs) else None
            probabilities = iter(head.probabilities(outputs) if head else softmax(outputs, 1))
            for row in islice(rows, _CHUNK):
                own = np.array(list(islice(probabilities, len(row["tokens"]))))
                found = entities_in(row["tokens"], own, self._tags) if len(own) else []
                records.append(row | {"entities": found})
        return records

    def _outputs(self, located: list[tuple[str, Row]]) -> Iterator[Float[np.ndarray, "words _"]]:
        """The output at each word's first piece, for a chunk of sentences at a time."""
        encodings, firsts = [], []
        for where, row in located:  # all are measured before any is run
            pieces = [self._pieces(word) for word in row["tokens"]]
            ids = [*self._ends[:1], *(n for word in pieces for n in word), *self._ends[1:]]
            if len(ids) > self._most:
                raise InputError(f"{where} has {len(ids)} pieces, and {self._most} fit. Split it.")
            encodings.append(Encoding(ids, [0] * len(ids)))
            firsts.append(np.cumsum([1, *map(len, pieces)])[:-1])
        for start in range(0, len(located), _CHUNK):
            chunk = encodings[start : start + _CHUNK]
            offsets = np.cumsum([0, *(len(encoding.ids) for encoding in chunk)])[:-1]
            places = map(np.add, firsts[start : start + _CHUNK], offsets, strict=True)
            yield self._run(chunk)[np.concatenate([*places])]


def spans(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Each entity's start, end and type. As in conlleval, a stray I- tag begins one.

    Examples:
        >>> spans(["B-PER", "I-PER", "B-PER", "O", "I-LOC"])
        [(0, 2, 'PER'), (2, 3, 'PER'), (4, 5, 'LOC')]
    """
    found: list[tuple[int, int, str]] = []
    for n, tag in enumerate(tags):
        if tag[0] == "I" and found and found[-1][1:] == (n, tag[2:]):
            found[-1] = (found[-1][0], n + 1, tag[2:])
        elif tag != "O":
            found.append((n, n + 1, tag[2:]))
    return found


def entities_in(
    tokens: Sequence[str], probabilities: Float[np.ndarray, "tokens tags"], tags: Sequence[str]
) -> list[Row]:
    """The likeliest tags' entities. A span's distribution over types and O is its tokens' mean."""
    kinds, kind_of = np.unique([tag[2:] for tag in tags], return_inverse=True)
    entities = []
    for start, end, kind in spans([tags[n] for n in probabilities.argmax(1)]):
        shares = np.bincount(kind_of, probabilities[start:end].mean(0))
        entity = {"start": start, "end": end, "text": " ".join(tokens[start:end]), "type": kind}
        doubt = max(0.0, 1 - float(shares[kinds.tolist().index(kind)]))
        entities.append(entity | {"doubt": doubt, "entropy": max(0.0, float(entr(shares).sum()))})
    return entities


def route_entities(
    model: Any,
    records: Iterable[Row],
    types: Sequence[str] | Mapping[str, str],
    *,
    threshold: float = 0.4,
    templates: Mapping[str, str] | None = None,
) -> Records:
    """Let a language model classify again each entity whose `doubt` is above the threshold.

    Such an entity gets the model's `type`, which is `None` if it says that it is no entity, and
    keeps the tagger's as `tagged_type`. If the reply cannot be used, `error` says why instead.

    Args:
        model: Anything that `score` takes.
        records: From a `Tagger`.
        types: The tagger's, or a mapping from each to the word that the model should use for it.
        templates: A replacement for the prompt "entity".
    """
    called = dict(types) if isinstance(types, Mapping) else {kind: kind for kind in types}
    meant: dict[str, str | None] = {word: kind for kind, word in called.items()}
    if isinstance(types, str) or not called or NONE in meant or len(meant) < len(called):
        raise InputError(f"types must list the kinds of entity, by different words and not {NONE}.")
    meant[NONE], replacements = None, check_templates(templates or {})
    records = list(records)
    if not all(isinstance(row, Mapping) and "entities" in row for row in records):
        raise InputError("Give a list of a Tagger's records, which have 'tokens' and 'entities'.")
    routed = Records(row | {"entities": [dict(e) for e in row["entities"]]} for row in records)
    doubtful = [(row, e) for row in routed for e in row["entities"] if e["doubt"] > threshold]
    generator, listed = generator_for(model), ", ".join(called.values())
    forms = {form: word for word in meant for form in (word, word.capitalize())}
    given = tuple(forms) if "weights" in generator.abilities else ()

    def query(row: Row, entity: Row) -> Query:
        fields = {"types": listed, "text": " ".join(row["tokens"]), "phrase": entity["text"]}
        asked = {"question": filled("entity", replacements, **fields)}
        options = Options(system="", max_new_tokens=256)
        return Query(asked, options, greedy=not given, given=given, ended=False)

    replies = generator.complete(query(*pair) for pair in doubtful)
    for (_, entity), reply in zip(doubtful, replies, strict=True):
        if isinstance(word := _chosen(reply, forms, scored=bool(given)), InputError):
            entity["error"] = str(word)
        else:
            entity |= {"tagged_type": entity["type"], "type": meant[word]}
    return routed


def _chosen(reply: Reply, forms: Mapping[str, str], *, scored: bool) -> str | InputError:
    if isinstance(reply, InputError):
        return reply
    if scored:
        return list(forms.values())[member_likelihoods(reply)[0].argmax()]
    said = f" {' '.join(words(clean(reply[0].text)))} "
    named = {word for word in forms.values() if f" {' '.join(words(word))} " in said}
    if len(named) != 1 or " not " in said:
        return InputError(f"The reply does not name one of the types: {reply[0].text!r:.120}.")
    return named.pop()


def _sentences(rows: Rows, *, tagged: bool) -> list[tuple[str, Row]]:
    located = []
    for where, given in locate(rows, ["tokens", "tags", "text"]):
        row = dict(given) if isinstance(given, Mapping) else {"text": given}
        if row.get("tokens") is None and not isinstance(row.get("text"), str):
            raise InputError(f"{where} has neither a 'text' nor its 'tokens'.")
        row["tokens"] = _TOKEN.findall(row["text"]) if row.get("tokens") is None else row["tokens"]
        for name in ["tokens", *["tags"] * tagged]:
            row[name] = list_value(row.get(name), f"{where}: {name!r}", '["a", "b"]')
            if not all(isinstance(item, str) for item in row[name]):
                raise InputError(f"{where}: each of {name!r} must be text, in quotes.")
        if tagged and not len(row["tokens"]) == len(row["tags"]) == sum(
            bool(_TAG.fullmatch(tag)) for tag in row["tags"]
        ):
            raise InputError(f"{where} needs a tag for each token: O, B-TYPE or I-TYPE.")
        located.append((where, row))
    return located
