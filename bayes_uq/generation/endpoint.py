"""A model behind a server that speaks the OpenAI chat and completions protocols."""

import asyncio
import math
import os
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import platformdirs

from bayes_uq.checks import check_count
from bayes_uq.errors import InputError
from bayes_uq.generation.concurrency import MAX_CONCURRENCY, all_of, ordered_map, submit
from bayes_uq.generation.endpoint_dialect import (
    CHAT,
    COMPLETIONS,
    MOST_ALTERNATIVES,
    REJECTED,
    Body,
    Dialect,
    Prompt,
    find_dialect,
)
from bayes_uq.generation.endpoint_replies import Choice, as_completion
from bayes_uq.generation.generator import Ability, Query, Reply
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import as_chat
from bayes_uq.generation.remote import QueryError, first_seed, posed_field, refuse_ignored
from bayes_uq.generation.reply_store import ReplyStore, digest
from bayes_uq.generation.requests import Completion

_OUR_FIELDS = {"model", "messages", "prompt", "n", "seed", "stream", "echo", "stop", "logprobs"}
_OUR_FIELDS |= {"top_logprobs", "temperature", "top_p", "max_tokens", "max_completion_tokens"}


@dataclass(eq=False)
class _Series:
    """A prompt's greedy answer, or its numbered samples. Identical queries in flight share one."""

    name: str
    dialect: Dialect
    prompt: Prompt
    options: Options
    alternatives: int
    seed: int | None
    found: dict[int, Choice] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def body(self, numbers: list[int]) -> Body:
        seed = None if self.seed is None else self.seed + numbers[0]
        return self.dialect.body(self.prompt, self.options, self.alternatives, seed, len(numbers))


class Endpoint:
    """A model served by OpenAI, vLLM, llama.cpp, Ollama or the like. See docs/endpoints.md.

    The key, if one is needed, comes from `OPENAI_API_KEY`. Nothing is sent until it is first used.

    Args:
        url: The base URL, which usually ends in /v1.
        model: The server's name for the model.
        concurrency: The most requests in flight.
        timeout: Seconds to wait for each attempt's reply.
        retries: Further attempts after a time-out, a lost connection, a 429 or a 5xx.
        cache: The folder that keeps replies. `True` is one in the user's cache folder.
        extra_body: More fields for every request, such as `{"reasoning_effort": "low"}`.

    Attributes:
        usage: Calls and tokens so far.
        extra_digest: Names any `extra_body` among a run's settings, without giving it away.
    """

    def __init__(
        self,
        url: str,
        model: str,
        *,
        concurrency: int = 32,
        timeout: float = 120.0,
        retries: int = 4,
        cache: bool | str | os.PathLike[str] = True,
        extra_body: Mapping[str, Any] | None = None,
    ) -> None:
        from bayes_uq.generation.endpoint_client import Client  # `openai` is slow to import

        if not (isinstance(model, str) and model.strip()):
            raise InputError("An endpoint needs the name that its server gives the model.")
        check_count("concurrency", concurrency, 1, MAX_CONCURRENCY)
        check_count("retries", retries, 0)
        if not (isinstance(timeout, int | float) and 0 < timeout < math.inf):
            raise InputError(f"timeout must be a number of seconds above 0, not {timeout!r}.")
        if taken := ", ".join(sorted(_OUR_FIELDS.intersection(extra_body or ()))):
            raise InputError(f"extra_body cannot set {taken}. Use the options of `score`.")
        self.url, self.model, self._concurrency = _base_url(url), model, int(concurrency)
        self.extra_digest = digest(extra_body) if extra_body else None
        common = {"model": model, **(extra_body or {})}
        self._client = Client(
            self.url, common, concurrency=self._concurrency, timeout=timeout, retries=int(retries)
        )
        self.usage = self._client.usage
        if cache is True:
            cache = platformdirs.user_cache_path("bayes_uq") / "replies"
        self._store = ReplyStore(Path(cache).expanduser().absolute() if cache else None)
        self._name = digest(self.url, common)
        self._dialects: dict[str, Dialect] = {}
        self._missing: dict[str, str] = {}  # why a route does not work, while the other does
        self._probing = asyncio.Lock()
        self._series: weakref.WeakValueDictionary[str, _Series] = weakref.WeakValueDictionary()

    def __repr__(self) -> str:
        return f"Endpoint({self.url!r}, {self.model!r})"

    @property
    def abilities(self) -> frozenset[Ability]:
        """What its completions can hold. A wrong key, model or URL raises `InputError`."""
        if not self._dialects:
            self._client.failure = None
            with suppress(QueryError):  # a base model has the other route
                submit(self._dialect(CHAT)).result()
        most = next(iter(self._dialects.values())).alternatives
        levels: list[Ability] = ["text", "log_probs", "alternatives"]
        return frozenset(levels[: 1 if most is None else 3 if most else 2])

    def complete(self, queries: Iterable[Query]) -> Iterator[Reply]:
        """Each query's reply, in order. A failure that every query would meet is raised."""
        self._client.failure = None  # the server may be back
        return ordered_map(self._reply, queries, self._concurrency)

    async def _reply(self, query: Query) -> Reply:
        if not (query.greedy or query.draws or query.given):
            return ()
        try:
            row, top = query.row, query.alternatives
            plain = posed_field(query) == "prompt"
            prompt = row["prompt"] if plain else as_chat(row, query.options.system)
            dialect = await self._dialect(COMPLETIONS if plain else CHAT)
            refuse_ignored(query, dialect.sampling, repr(self))
            # An answer has every alternative, so that a later score finds them kept. Samples have
            # one, since llama.cpp gives no log-probabilities at all when asked for none.
            series = partial(self._completions, dialect, prompt, query.options)
            parts = [series(MOST_ALTERNATIVES, None, range(1))] if query.greedy else []
            if query.draws:
                most = MOST_ALTERNATIVES if top and not query.greedy else 1
                parts.append(series(most, first_seed(query, prompt), query.draws))
            first, *rest = (completion for part in await all_of(parts) for completion in part)
        except QueryError as error:
            self._client.check()
            return InputError(str(error))
        listed = tuple(place[:top] for place in first.alternatives or ()) if top else None
        others = (completion._replace(alternatives=None) for completion in rest)
        return first._replace(alternatives=listed or None), *others

    async def _completions(
        self,
        dialect: Dialect,
        prompt: Prompt,
        options: Options,
        alternatives: int,
        seed: int | None,
        numbers: range,
    ) -> list[Completion]:
        """The completions of a series: those kept, and the rest from the server."""
        body = dialect.body(prompt, options, alternatives, seed)
        name = digest(self._name, dialect.served, body, seed)
        series = _Series(name, dialect, prompt, options, alternatives, seed)
        series = self._series.setdefault(name, series)
        async with series.lock:
            for number, kept in self._store.read(name).items():
                series.found.setdefault(number, Choice(*kept))
            self.usage.cached += sum(number in series.found for number in numbers)
            await self._draw(series, numbers)
        sample = seed is not None
        return [as_completion(series.found[n], options.stop, sample=sample) for n in numbers]

    async def _draw(self, series: _Series, numbers: Iterable[int]) -> None:
        """Ask for those not yet found, in as few requests as the server allows."""
        runs: list[list[int]] = []
        # llama.cpp and vLLM give choice i the seed + i, so a run with a gap would repeat a sample.
        for number in (number for number in numbers if number not in series.found):
            if runs and runs[-1][-1] == number - 1 and len(runs[-1]) < series.dialect.choices:
                runs[-1].append(number)
            else:
                runs.append([number])
        await all_of(self._request(series, run) for run in runs)

    async def _request(self, series: _Series, numbers: list[int]) -> None:
        dialect = series.dialect
        probe = replace(dialect, choices=1).probe()  # a refused `n` is no reason to stop
        try:
            choices = await self._client.post(dialect.route, series.body(numbers), probe)
        except QueryError as error:
            if error.status not in REJECTED or len(numbers) == 1:
                raise
            if len(numbers) <= dialect.choices:
                await self._request(series, numbers[:1])  # if this passes, `n` was too large
                dialect.choices = min(dialect.choices, len(numbers) // 2)
        else:
            found = dict(zip(numbers, choices, strict=False))
            series.found |= found
            self._store.add(series.name, found)
            if len(found) < len(numbers):
                dialect.choices = len(found)
        await self._draw(series, numbers)

    async def _dialect(self, route: str) -> Dialect:
        """The route's dialect. If only the other route works, this raises `QueryError`."""
        if route not in self._dialects:
            async with self._probing:
                self._client.check()
                if route not in self._dialects and route not in self._missing:
                    await self._learn(route)
        if route in self._missing:
            raise QueryError(self._missing[route])
        return self._dialects[route]

    async def _learn(self, route: str) -> None:
        try:
            await self._probe(route)
            return
        except QueryError as error:
            failed = error
        hint = ""
        if failed.status in (*REJECTED, 404, 405, 501):
            other = COMPLETIONS if route == CHAT else CHAT
            with suppress(QueryError):
                if other not in self._dialects:
                    await self._probe(other)
                fields = "a 'prompt'" if route == CHAT else "a 'question' or 'messages'"
                self._missing[route] = f"{failed} Give this model rows with {fields}."
                return
            names = sorted(await self._client.models())
            if names and self.model not in names:
                hint = f" It serves {', '.join(names[:10])}{' and more' * (len(names) > 10)}."
        self._client.fail(failed, hint)

    async def _probe(self, route: str) -> None:
        try:
            dialect = Dialect(**self._store.read(self._name)[route])
        except KeyError, TypeError:
            dialect = None
        # llama.cpp may have been started with another model since.
        owners = await self._client.models() if dialect is None or dialect.served else {}
        if dialect is None or (owners and dialect.served not in owners):
            dialect = await find_dialect(partial(self._client.send, route), route, owners)
            self._store.add(self._name, {route: asdict(dialect)})
        if dialect.served not in ("", self.model):
            warnings.warn(f"{self!r} is answered by the model {dialect.served!r}.", stacklevel=1)
        if not dialect.temperature:
            warnings.warn(f"{self!r} takes no temperature: its answers are samples.", stacklevel=1)
        self._dialects[route] = dialect


def _base_url(url: str) -> str:
    """It is shown and stored, so it may hold no credentials; and if it does, it is not shown."""
    with suppress(ValueError, AttributeError):
        parts = urlsplit(url := url.strip())
        plain = url.isprintable() and not set(url) & set("@?# ")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
            return url.rstrip("/").removesuffix(f"/{CHAT}").removesuffix(f"/{COMPLETIONS}")
    raise InputError(
        "The endpoint must be a URL such as http://localhost:8000/v1, without a password or a "
        "query. Put any key in OPENAI_API_KEY."
    )
