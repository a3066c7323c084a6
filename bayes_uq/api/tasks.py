"""What a posterior was fine-tuned to do. It travels, and is saved, in the likelihood."""

from dataclasses import replace
from typing import Any, NamedTuple

from bayes_uq.errors import InputError
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import Prompt
from bayes_uq.generation.requests import Continuation
from bayes_uq.models.encoder import Encoder
from bayes_uq.models.tokenizer import Encoding
from bayes_uq.posteriors.likelihoods import Categorical
from bayes_uq.records.rows import COLUMNS, Kind, Row


class Task(NamedTuple):
    """The default is that of a model that was not fine-tuned.

    Attributes:
        system: With `stop`, how questions were posed in training; see `Options`.
        labels: A classifier's classes, in the order of its logits.
    """

    kind: Kind = "answers"
    system: str | None = None
    stop: tuple[str, ...] = ()
    labels: tuple[str | int, ...] = ()

    @property
    def likelihood(self) -> Categorical:
        """For packed rows, which hold several targets each."""
        return Categorical(per_token=True, task=tuple(self._asdict().items()))

    def pose[T: Options](self, options: T) -> T:
        """The options, with the prompt settings of training where they name none."""
        system = self.system if options.system is None else options.system
        return replace(options, system=system, stop=options.stop or self.stop)


def task_of(model: Any) -> Task:
    """The task of a model or posterior."""
    return read_task(getattr(model, "likelihood", None))


def read_task(likelihood: Any) -> Task:
    """The task that a likelihood carries, if any."""
    given = dict(getattr(likelihood, "task", ()))
    if given.keys() - Task._fields or given.get("kind", "answers") not in COLUMNS:
        raise InputError("This posterior was fine-tuned by a newer bayes-uq. Upgrade bayes-uq.")
    return Task(**given)


def encode_text(classifier: Encoder, row: Row) -> Encoding:
    """A row's `text` for a classifier from `load_classifier`. It must be there, and must fit."""
    if not row["text"].strip():
        raise InputError("The text is empty.")
    (encoding,) = classifier.tokenizer.encode_texts([row["text"]])  # type: ignore[attr-defined]
    classifier.check_length(len(encoding.ids))
    return encoding


def encode_choices(prompt: Prompt, choices: list[str]) -> list[Continuation]:
    """Each choice as the beginning of a reply. Its logit is its tokens' mean log-probability.

    The sum would favour short choices so strongly that fine-tuning is spent on undoing that.
    """
    return [prompt.given(text, ended=False) for text in choices]
