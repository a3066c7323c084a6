"""Any Python callable as a generator."""

import asyncio
import inspect
from annotationlib import Format
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from bayes_uq.checks import check_count
from bayes_uq.errors import InputError
from bayes_uq.generation.concurrency import MAX_CONCURRENCY, all_of, ordered_map, submit
from bayes_uq.generation.generator import Ability, Query, Reply
from bayes_uq.generation.prompts import as_chat
from bayes_uq.generation.remote import (
    QueryError,
    api_key,
    first_seed,
    posed_field,
    quoted,
    refuse_ignored,
    trim,
)
from bayes_uq.generation.requests import Completion

_KEYWORDS = ("temperature", "top_k", "top_p", "seed", "max_new_tokens", "stop")


class Function:
    """A callable, plain or async, that is called once for each answer and each sample.

    It gets the prompt as a string, or as a list of chat messages if its first parameter is named
    `messages`. It also gets those of `temperature` (0 for the answer), `top_k`, `top_p`, `seed`,
    `max_new_tokens` and `stop` that it names. It returns text.

    Args:
        concurrency: The most calls at once: by default 32 if it is async, and else 1, in the
            caller's thread, since it may not be safe in others.

    Examples:
        >>> from bayes_uq.generation.options import Options
        >>> shout = Function(lambda prompt: prompt.upper())
        >>> [(answer,)] = shout.complete([Query({"prompt": "au. ag"}, Options(stop="."))])
        >>> answer.text
        'AU'
    """

    abilities: frozenset[Ability] = frozenset({"text"})

    def __init__(self, function: Callable[..., Any], *, concurrency: int | None = None) -> None:
        if not callable(function):
            raise InputError(f"A generator must be callable, not a {type(function).__name__}.")
        self.function = function
        self._is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        self._chat, self._keywords = _read_signature(function)
        self._concurrency = (32 if self._is_async else 1) if concurrency is None else concurrency
        check_count("concurrency", self._concurrency, 1, MAX_CONCURRENCY)
        self._slots = asyncio.Semaphore(self._concurrency)
        self._threads = ThreadPoolExecutor(self._concurrency)

    def __repr__(self) -> str:
        return f"Function({getattr(self.function, '__name__', type(self.function).__name__)})"

    def complete(self, queries: Iterable[Query]) -> Iterator[Reply]:
        """Each query's reply, in order. A sampling option that it does not take is raised."""
        if self._concurrency == 1 and not self._is_async:
            return (self._reply_here(query) for query in queries)
        return ordered_map(self._reply, queries, self._concurrency)

    def _reply_here(self, query: Query) -> Reply:
        def finish(call: Callable[[], Any]) -> Any:
            result = call()  # a lambda around an async function returns a coroutine
            return submit(result).result() if inspect.iscoroutine(result) else result

        refuse_ignored(query, self._keywords, repr(self))
        try:
            return _completions([finish(call) for call in self._calls(query)], query)
        except Exception as error:
            return _failure(error)

    async def _reply(self, query: Query) -> Reply:
        async def finish(call: Callable[[], Any]) -> Any:
            async with self._slots:
                threaded = not self._is_async
                result = (
                    await asyncio.wrap_future(self._threads.submit(call)) if threaded else call()
                )
                return await result if isinstance(result, Awaitable) else result

        refuse_ignored(query, self._keywords, repr(self))
        try:
            return _completions(await all_of(map(finish, self._calls(query))), query)
        except Exception as error:
            return _failure(error)

    def _calls(self, query: Query) -> list[Callable[[], Any]]:
        if not (query.greedy or query.draws or query.given):
            return []
        given = {name: getattr(query.options, name) for name in _KEYWORDS}
        seed = first_seed(query, self._prompt(query))
        settings = [given | {"temperature": 0.0, "top_k": None, "top_p": 1.0}] * query.greedy
        settings += [given | {"seed": seed + number} for number in query.draws]
        return [  # each has its own list of messages, since a chat function may append to it
            partial(_call, self.function, self._prompt(query), {k: each[k] for k in self._keywords})
            for each in settings
        ]

    def _prompt(self, query: Query) -> str | list[dict[str, Any]]:
        row, system = query.row, query.options.system
        if posed_field(query) == "prompt":
            return [{"role": "user", "content": row["prompt"]}] if self._chat else row["prompt"]
        if self._chat:
            return [dict(message) for message in as_chat(row, system)]
        messages = as_chat(row, system, examples=())
        if all(message["role"] != "assistant" for message in messages):
            return "\n\n".join(message["content"] for message in messages)
        turns = [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
        return "\n\n".join([*turns, "Assistant:"])


def _call(function: Callable[..., Any], prompt: Any, keywords: dict[str, Any]) -> Any:
    try:
        return function(prompt, **keywords)
    except StopIteration as error:  # a future cannot hold one, and would never finish
        raise RuntimeError("StopIteration") from error


def _read_signature(function: Callable[..., Any]) -> tuple[bool, list[str]]:
    """Whether it takes messages, and which keywords."""
    try:
        signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    except ValueError:  # some built-ins have none
        return False, []
    names = list(signature.parameters)
    keywords = [name for name in names[1:] if name in _KEYWORDS]
    try:
        signature.bind("", **dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(
            f"The function must take the prompt, and need no more than {', '.join(_KEYWORDS)}: "
            f"{error}."
        ) from None
    return names[0] == "messages", keywords


def _completions(results: list[Any], query: Query) -> tuple[Completion, ...]:
    for result in results:
        if not isinstance(result, str):
            raise QueryError(f"The function returned {type(result).__name__}, not text.")
    return tuple(trim(Completion(result), query.options.stop) for result in results)


def _failure(error: Exception) -> InputError:
    if isinstance(error, QueryError):
        return InputError(str(error))
    return InputError(f"The function raised {type(error).__name__}: {quoted(error, api_key())}.")
