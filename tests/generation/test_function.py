"""Python callables as generators."""

import asyncio
import threading

import pytest

from bayes_uq.errors import InputError
from bayes_uq.generation.function import Function
from bayes_uq.generation.generator import Query
from bayes_uq.generation.options import Options


def ask(function, *rows, draws=0, **options):
    queries = [Query(row, Options(**options), draws=range(draws)) for row in rows]
    replies = function.complete(queries)
    return [r if isinstance(r, InputError) else [c.text for c in r] for r in replies]


def fussy(prompt):
    if prompt == "empty":
        next(iter(()))
    return {"a": "A", "none": None}[prompt]


async def fussy_async(prompt):
    await asyncio.sleep(0)
    return fussy(prompt)


@pytest.mark.parametrize(
    "function",
    [
        Function(fussy),
        Function(fussy, concurrency=4),
        Function(fussy_async),
        Function(lambda prompt: fussy_async(prompt)),
    ],
    ids=["plain", "threads", "async", "lambda"],
)
def test_a_failed_call_costs_its_own_row_even_inside_a_running_loop(function, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")

    async def cell():
        prompts = ["a", "sk-secret", "none", "empty", " ", "a"]
        return ask(function, *({"prompt": prompt} for prompt in prompts), draws=2)

    first, raised, wrong, stopped, blank, last = asyncio.run(cell())
    assert first == last == ["A"] * 3
    assert str(raised) == "The function raised KeyError: '[key]'."
    assert str(wrong) == "The function returned NoneType, not text."
    assert "StopIteration" in str(stopped) and "empty" in str(blank)


def test_the_first_parameter_chooses_between_a_string_and_messages():
    chat = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    rows = {"question": "Gold?"}, {"messages": chat}, {"prompt": "1 +"}
    assert ask(Function(lambda prompt: prompt), *rows, system="Be brief.") == [
        ["Be brief.\n\nGold?"],
        ["System: Be brief.\n\nUser: u\n\nAssistant: a\n\nUser: u\n\nAssistant:"],
        ["1 +"],
    ]
    last = Function(lambda messages: messages.pop()["content"])
    assert ask(last, *rows, draws=1, system="") == [["Gold?"] * 2, ["u"] * 2, ["1 +"] * 2]
    assert len(chat) == 3


def test_it_gets_the_options_that_it_names_and_others_are_refused():
    function = Function(lambda prompt, temperature, seed: f"{temperature} {seed}")
    [[answer, *samples]] = ask(function, {"prompt": "a"}, draws=3, temperature=0.5)
    assert answer == "0.0 0" and len(set(samples)) == 3
    assert all(sample.startswith("0.5 ") for sample in samples)
    assert ask(function, {"prompt": "a"}, draws=2, temperature=0.5) == [[answer, *samples[:2]]]
    with pytest.raises(InputError, match="does not take top_p"):
        ask(function, {"prompt": "a"}, draws=1, top_p=0.5)


def test_an_id_gives_the_same_samples_as_text_or_number():
    rows = ({"prompt": "a", "id": name} for name in (1, "1", 2))
    number, text, other = ask(Function(lambda prompt, seed: str(seed)), *rows, draws=2)
    assert number == text != other


def test_calls_run_in_the_callers_thread_unless_told_otherwise():
    here = Function(lambda prompt: threading.current_thread().name)
    assert ask(here, {"prompt": "a"}) == [[threading.current_thread().name]]
    together = threading.Barrier(4, timeout=60)
    [places] = ask(
        Function(lambda p: str(together.wait()), concurrency=4), {"prompt": "a"}, draws=3
    )
    assert sorted(places) == list("0123")


@pytest.mark.parametrize("function", ["text", lambda: "", lambda prompt, other: ""])
def test_what_cannot_be_called_with_a_prompt_is_refused(function):
    with pytest.raises(InputError):
        Function(function)
