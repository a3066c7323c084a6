"""Requests to one server: the key, the limit on those in flight, and whose fault a failure is.

The `openai` client retries connection errors, time-outs, 408, 409, 429 and 5xx. It waits as long
as Retry-After says, up to two minutes, and otherwise 0.5 s, doubling up to 8 s.
"""

import asyncio
import json
import weakref
from dataclasses import dataclass
from typing import Any

import openai

from bayes_uq.errors import InputError, RunError
from bayes_uq.generation.concurrency import submit
from bayes_uq.generation.endpoint_dialect import Body
from bayes_uq.generation.endpoint_replies import MALFORMED, Choice, read_choice
from bayes_uq.generation.remote import HIDDEN, QueryError, api_key, quoted

_SECRET_LENGTH = 12  # a shorter key, such as "ollama", may be in an answer by chance
_LONGEST_WAIT = 120  # seconds, as in the client
_HINTS = {
    401: "Set OPENAI_API_KEY to a key that it accepts.",
    402: "Check the account's credit.",
    403: "Check that OPENAI_API_KEY may use this model.",
    404: "Check the model's name, and that the URL is the base one, which usually ends in /v1.",
    429: "Check the account's quota, or lower the concurrency.",
}


@dataclass
class Usage:
    """What an endpoint has cost so far, its probe included.

    Attributes:
        calls: Requests that the server answered.
        cached: Answers and samples that were not asked for again.
    """

    calls: int = 0
    cached: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def __str__(self) -> str:
        return (
            f"{self.calls:,} {'call' if self.calls == 1 else 'calls'} used "
            f"{self.prompt_tokens:,} prompt and {self.completion_tokens:,} completion tokens; "
            f"{self.cached:,} {'reply' if self.cached == 1 else 'replies'} came from the cache."
        )


class Client:
    """A server. `common` goes into every request.

    Attributes:
        failure: Why no request can succeed. While it is set, none is sent.
    """

    def __init__(
        self, url: str, common: Body, *, concurrency: int, timeout: float, retries: int
    ) -> None:
        self._url, self._common, self._timeout, self._key = url, common, timeout, api_key()
        if not (
            self._key.isascii() and self._key.isprintable()
        ):  # the client's error would show it
            raise InputError("OPENAI_API_KEY has a line break or a character that is not ASCII.")
        self.usage = Usage()
        self.failure: str | None = None
        self._openai = client = openai.AsyncOpenAI(
            base_url=url,
            api_key=self._key or "none",  # it insists on one
            timeout=openai.Timeout(timeout, connect=min(timeout, 10)),
            max_retries=retries,
        )
        self._options: Any = {} if self._key else {"headers": {"Authorization": openai.omit}}
        self._slots, self._checking = asyncio.Semaphore(concurrency), asyncio.Lock()
        weakref.finalize(self, lambda: submit(client.close())).atexit = False

    async def models(self) -> dict[str, str]:
        """The owner of each model that the server lists, if it lists any."""
        options = self._options | {"max_retries": 0, "timeout": min(self._timeout, 10)}
        try:
            listing = json.loads(await self._openai.get("models", cast_to=bytes, options=options))
            return {quoted(m["id"], self._key): str(m.get("owned_by")) for m in listing["data"]}
        except (openai.APIError, *MALFORMED):
            return {}

    async def post(self, route: str, body: Body, probe: Body) -> list[Choice]:
        """A reply's choices. A failure of this request alone raises `QueryError`.

        If it fails while nothing else succeeds, `probe`, which is known to be good, is sent. Should
        that fail too, the fault is the server's: `failure` is set and raised. No status is taken
        to be the request's own fault, since some servers answer a wrong key with a 400.
        """
        async with self._slots:
            self.check()
            calls = self.usage.calls
            try:
                return await self.send(route, body)
            except QueryError as failed:
                async with self._checking:
                    alone = self.usage.calls == calls or failed.status == 401
                    if alone and self.failure is None:
                        try:
                            await self.send(route, probe)
                        except QueryError as error:
                            self.fail(error)
                self.check()
                raise

    def fail(self, error: QueryError, more: str = "") -> None:
        """Set and raise `failure`, with its likely fix."""
        hint = _HINTS.get(error.status or 0, "Check the URL, the model's name and the server.")
        self.failure = f"{error} {hint}{more}"
        self.check()

    def check(self) -> None:
        """Raise `failure`, if there is one. A server that has answered was named rightly."""
        if self.failure is not None:
            raise (RunError if self.usage.calls else InputError)(self.failure) from None

    async def send(self, route: str, body: Body) -> list[Choice]:
        """A reply's choices, with the retries that the client lacks.

        A reply that cannot be read is asked for once more. A rate limit is waited out for as long
        as other requests get through it.
        """
        broken = 0
        while True:
            calls, wait = self.usage.calls, None
            try:
                data = await self._openai.post(
                    route, body=body | self._common, cast_to=bytes, options=self._options
                )
            except openai.APIError as error:
                problem = QueryError(self._describe(error), getattr(error, "status_code", None))
                if isinstance(error, openai.RateLimitError) and self.usage.calls > calls:
                    wait = _seconds(error.response.headers.get("retry-after", "1"))
            else:
                try:
                    return self._read(data)
                except MALFORMED:
                    said = quoted(data.decode(errors="replace"), self._key)
                    problem = QueryError(f"{self._url} gave a reply that cannot be read: {said}.")
                    broken += 1
                    wait = 0.0 if broken == 1 else None
            if wait is None:
                raise problem  # out here, it is not chained to one that holds the server's words
            await asyncio.sleep(wait)

    def _read(self, data: bytes) -> list[Choice]:
        reply = json.loads(data)
        listed = sorted(reply["choices"], key=lambda choice: choice.get("index") or 0)
        choices = [self._without_key(read_choice(choice)) for choice in listed]
        if not choices:
            raise ValueError
        usage = reply.get("usage") or {}
        self.usage.calls += 1
        self.usage.prompt_tokens += usage.get("prompt_tokens") or 0
        seen = sum(len(choice.tokens) for choice in choices)  # llama.cpp counts the first choice
        self.usage.completion_tokens += max(usage.get("completion_tokens") or 0, seen)
        return choices

    def _without_key(self, choice: Choice) -> Choice:
        said = f"{choice.content}{choice.refusal}{''.join(token[0] for token in choice.tokens)}"
        if len(self._key) < _SECRET_LENGTH or self._key not in said:
            return choice
        content, refusal = (
            t and t.replace(self._key, HIDDEN) for t in (choice.content, choice.refusal)
        )
        return choice._replace(content=content, refusal=refusal, tokens=[])

    def _describe(self, error: openai.APIError) -> str:
        if isinstance(error, openai.APITimeoutError):
            return f"{self._url} did not reply within the timeout of {self._timeout:g} s."
        if not isinstance(error, openai.APIStatusError):
            cause = quoted(error.__cause__ or "", self._key) or "the connection was lost"
            return f"{self._url} could not be reached: {cause}."
        if error.status_code == 401:  # the message may quote a part of the key
            return f"{self._url} answered 401: the key is wrong or missing."
        said = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        return (
            f"{self._url} answered {error.status_code}: {quoted(said or 'no reason', self._key)}."
        )


def _seconds(retry_after: str) -> float | None:
    try:
        return float(retry_after) if float(retry_after) <= _LONGEST_WAIT else None
    except ValueError:  # a date
        return None
