"""Which parts of the protocol a server speaks for a model, and how to word a request to it.

Servers refuse what they lack, or ignore it, each in its own words. So the probe reads no error
messages: it tries a request, and looks at what comes back.
"""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from bayes_uq.generation.endpoint_replies import Choice
from bayes_uq.generation.options import Options
from bayes_uq.generation.remote import QueryError, thought_length

Body = dict[str, Any]
Prompt = str | list[dict[str, Any]]

CHAT, COMPLETIONS = "chat/completions", "completions"
REJECTED = (400, 413, 422)  # the server works, and objects to this request
MOST_ALTERNATIVES, _MOST_STOPS, _MOST_CHOICES = 20, 4, 128  # OpenAI's limits
_REFUSED = (*REJECTED, 403, 501)  # OpenAI forbids log-probabilities for some models
_PROBE = "Write six random digits:"  # two samples of it are unlikely to agree
# None is a default, since OpenAI's reasoning models accept the defaults and nothing else.
_PROBE_OPTIONS = Options(max_new_tokens=16, temperature=0.99, top_p=0.99, stop=("\n\n\n",))
# Unless told otherwise, llama.cpp cuts the distribution's tail, and applies temperature last; vLLM
# takes such settings from the checkpoint's generation_config.json.
_PLAIN_SAMPLING: dict[str, Body] = {
    "llamacpp": {"top_k": 0, "min_p": 0, "samplers": ["temperature", "top_k", "top_p"]},
    "vllm": {"top_k": -1, "min_p": 0, "repetition_penalty": 1},
}


@dataclass
class Dialect:
    """What a route accepts. The defaults ask for the least.

    Attributes:
        limit: The token limit's name. Ollama knows only `max_tokens`; reasoning models refuse it.
        alternatives: The most at each token; 0 for log-probabilities alone, `None` for neither.
        choices: The largest `n` to try. It falls when the server is found to give fewer.
        seeds_choices: Whether one seed gives `n` different samples.
        software: A key of `_PLAIN_SAMPLING`, or empty.
        served: The model that llama.cpp has loaded, which answers to any name.
    """

    route: str
    limit: str = "max_tokens"
    temperature: bool = False
    top_p: bool = False
    seed: bool = False
    stop: bool = False
    alternatives: int | None = None
    choices: int = 1
    seeds_choices: bool = True
    software: str = ""
    served: str = ""

    @property
    def sampling(self) -> list[str]:
        """The sampling options that it honours."""
        taken = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.software}
        return [name for name in taken if taken[name]]

    def body(
        self, prompt: Prompt, options: Options, alternatives: int, seed: int | None, count: int = 1
    ) -> Body:
        """A request for `count` samples or, without a seed, for the greedy answer."""
        greedy = seed is None
        body: Body = {"messages" if self.route == CHAT else "prompt": prompt}
        body[self.limit] = int(options.max_new_tokens)
        body |= _PLAIN_SAMPLING.get(self.software, {})
        if self.temperature:
            body["temperature"] = 0 if greedy else float(options.temperature)
        if self.top_p:
            body["top_p"] = 1.0 if greedy else float(options.top_p)
        if options.top_k is not None and not greedy:
            body["top_k"] = int(options.top_k)
        if self.seed and (count == 1 or self.seeds_choices):
            body["seed"] = seed or 0
        if count > 1:
            body["n"] = count
        if self.stop and options.stop:  # the rest are applied to the reply
            body["stop"] = list(options.stop[:_MOST_STOPS])
        if self.alternatives is not None:
            top = min(alternatives, self.alternatives)
            body["logprobs"] = True if self.route == CHAT else top
            if top and self.route == CHAT:
                body["top_logprobs"] = top
        return body

    def probe(self) -> Body:
        """A tiny request that uses every part."""
        prompt = [{"role": "user", "content": _PROBE}] if self.route == CHAT else _PROBE
        return self.body(prompt, _PROBE_OPTIONS, MOST_ALTERNATIVES, 1, min(self.choices, 2))


async def find_dialect(
    send: Callable[[Body], Awaitable[list[Choice]]], route: str, owners: Mapping[str, str]
) -> Dialect:
    """Probe a route: one request, if the server takes everything. Failure raises `QueryError`."""

    async def accepted(trial: Dialect) -> list[Choice]:
        try:
            return await send(trial.probe())
        except QueryError as error:  # older llama.cpp refuses `n` with a 500
            if error.status in _REFUSED or (error.status == 500 and trial.choices > 1):
                return []
            raise

    software = next((name for name in _PLAIN_SAMPLING if name in owners.values()), "")
    parts: dict[str, list[Any]] = {
        **{name: [True] for name in ("temperature", "top_p", "seed", "stop")},
        "alternatives": [MOST_ALTERNATIVES, 5, 0],  # OpenAI's completions give 5
        "software": [software],  # a gateway before the server may refuse its own parameters
        "choices": [_MOST_CHOICES],
    }
    dialect = Dialect(route, **{name: values[0] for name, values in parts.items()})
    if not (choices := await accepted(dialect)):
        # Start from the least request that works, and add each part that the server accepts.
        dialect = Dialect(route)
        if not (choices := await accepted(dialect)):
            dialect.limit = "max_completion_tokens" if route == CHAT else dialect.limit
            choices = await send(dialect.probe())
        for name, values in parts.items():
            for value in values:
                trial = replace(dialect, **{name: value})
                if trial != dialect and (found := await accepted(trial)):
                    dialect, choices = trial, found
                    break

    tokens = [token for choice in choices for token in choice.tokens]
    if not any(alternatives for _, _, alternatives in tokens):
        dialect.alternatives = 0 if tokens else None
    if any(choice.reasoned or thought_length(choice.content or "") for choice in choices):
        dialect.stop = False  # a stop string would end the reasoning
    if len(choices) == 1:
        dialect.choices = 1
    dialect.seeds_choices = len({choice.content for choice in choices}) > 1
    if list(owners.values()) == ["llamacpp"]:
        [dialect.served] = owners
    return dialect
