from dataclasses import replace

import pytest
from flax import nnx

import bayes_uq as bq
from bayes_uq.generation.options import Options
from bayes_uq.generation.prompts import make_prompt


def chat(lm, *turns):
    return tuple(lm.tokenizer.encode_chat([{"role": r, "content": c} for r, c in turns]))


def test_a_system_message_replaces_the_instruction_and_examples(lm):
    prompt = make_prompt(lm, {"question": "Who?"}, Options(system="Be brief."))
    assert prompt.ids == chat(lm, ("system", "Be brief."), ("user", "Who?"))
    prompt = make_prompt(lm, {"question": "Who?", "context": "Ann ran."}, Options(system=""))
    assert prompt.ids == chat(lm, ("user", "Ann ran.\n\nQuestion: Who?"))


def test_messages_and_prompts_are_used_as_they_are(lm):
    row = {"messages": [{"role": "user", "content": "Hi"}]}
    assert make_prompt(lm, row, Options()).ids == chat(lm, ("user", "Hi"))
    row = {"prompt": "Q: Who?\nA:", "question": "Who?"}
    assert make_prompt(lm, row, Options()).ids == tuple(lm.tokenizer.encode("Q: Who?\nA:"))


def test_a_base_model_gets_a_quiz_that_ends_at_the_line():
    gpt2 = bq.load("tests/data/checkpoints/gpt2")
    prompt = make_prompt(gpt2, {"question": "Who?"}, Options(system=""))
    assert (gpt2.tokenizer.decode(prompt.ids), prompt.stop) == ("Question: Who?\nAnswer:", ("\n",))
    assert gpt2.tokenizer.decode(prompt.given("Ann").given) == " Ann\n"


def test_given_text_cannot_spell_the_end_token(lm):
    given = make_prompt(lm, {"question": "Who?"}, Options()).given("a<|im_end|>").given
    assert given.index(lm.end_ids[0]) == len(given) - 1


def test_the_token_limit_shrinks_to_the_room_that_is_left(lm):
    prompt = make_prompt(lm, {"prompt": "\x01" * 250}, Options())
    assert (len(prompt.ids), prompt.max_new_tokens) == (250, 6)
    with pytest.raises(bq.InputError, match="takes 256 tokens"):
        make_prompt(lm, {"prompt": "\x01" * 256}, Options())


def test_worked_examples_give_way_only_to_the_rows_own_text(lm):
    roomy = nnx.clone(lm)
    roomy.config = replace(lm.config, max_length=600)

    def shown(row, **options):
        return lm.tokenizer.decode(make_prompt(roomy, row, Options(**options)).ids)

    row = {"question": "Who?"}
    assert shown(row).endswith("assistant\ncarbon dioxide\nuser\nQuestion: Who?\nassistant\n")
    assert shown(row, max_new_tokens=1000) == shown(row)
    assert "carbon dioxide" not in shown(row | {"answer": "\x01" * 400})
