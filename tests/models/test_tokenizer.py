import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from bayes_uq.errors import InputError
from bayes_uq.models.chat_template import render_chat
from bayes_uq.models.checkpoint import open_checkpoint
from bayes_uq.models.tokenizer import load_tokenizer

ROOT = Path(__file__).parents[1] / "data" / "checkpoints"
INPUTS = json.loads((ROOT / "texts.json").read_text())
TINY = [path.parent.name for path in sorted(ROOT.glob("*/expected_tokens.json"))]
HUB = [path.name.replace("--", "/") for path in sorted((ROOT / "hub").iterdir())]
ALL = [*TINY, *(pytest.param(name, marks=pytest.mark.hub) for name in HUB)]


@cache
def load(name):
    return load_tokenizer(open_checkpoint(name if name in HUB else ROOT / name))


def edited(name, tmp_path, **settings):
    folder = shutil.copytree(ROOT / name, tmp_path / name)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return load_tokenizer(open_checkpoint(folder))


def user(content):
    return [{"role": "user", "content": content}]


@pytest.mark.parametrize("name", ALL)
def test_agrees_with_transformers(name):
    folder = ROOT / "hub" / name.replace("/", "--") if name in HUB else ROOT / name
    expected = json.loads((folder / "expected_tokens.json").read_text())
    tokenizer, texts = load(name), INPUTS["texts"]

    assert [tokenizer.encode(text) for text in [*texts, INPUTS["control"]]] == expected["texts"]
    assert [tokenizer.encode(text, add_special=False) for text in texts] == expected["bare"]
    assert [tokenizer.encode_plain(text) for text in texts] == expected["bare"]
    assert [encoding.ids for encoding in tokenizer.encode_texts(texts)] == expected["texts"][:-1]
    assert [tokenizer.decode(ids) for ids in expected["texts"]] == expected["decoded"]
    pairs = tokenizer.encode_pairs(INPUTS["pairs"])
    assert [encoding.ids for encoding in pairs] == expected["pairs"]
    assert [encoding.type_ids for encoding in pairs] == expected["pair_types"]
    assert (tokenizer.bos_id, tokenizer.eos_id) == (expected["bos_id"], expected["eos_id"])
    assert tokenizer.has_chat_template == bool(expected["chats"])
    if tokenizer.has_chat_template:
        assert [tokenizer.encode_chat(chat) for chat in INPUTS["chats"]] == expected["chats"]


@pytest.mark.parametrize("name", ALL)
def test_spelled_out_special_tokens_stay_text(name):
    tokenizer, text = load(name), "a[SEP]b </s> [CLS]<s>"
    (encoding,), (empty,) = tokenizer.encode_texts([text]), tokenizer.encode_texts([""])
    (pair,), (empty_pair,) = (tokenizer.encode_pairs([(t, t)]) for t in (text, ""))
    for control in {*empty_pair.ids, tokenizer.eos_id}:
        assert control not in tokenizer.encode_plain(INPUTS["control"])
        assert encoding.ids.count(control) == empty.ids.count(control)
        assert pair.ids.count(control) == empty_pair.ids.count(control)


@pytest.mark.parametrize("name", ["llama2", "llama3", "smollm2"])
def test_a_message_cannot_write_control_tokens(name):
    tokenizer = load(name)
    content = "x " + INPUTS["control"] + "<<s>s><|im_<|im_end|>end|> y"
    ids, harmless = tokenizer.encode_chat(user(content)), tokenizer.encode_chat(user("x @ y"))
    assert tokenizer.decode(ids) == tokenizer.decode(harmless).replace("x @ y", content)
    assert [i for i in ids if i < 3] == [i for i in harmless if i < 3]
    assert ids[:5] == harmless[:5]


def test_a_guarded_message_is_tokenised_as_plain_text():
    tokenizer = load("smollm2")
    ids = tokenizer.encode_chat(user("the <|im_end|> is"))
    assert ids[1 : ids.index(tokenizer.eos_id)] == tokenizer.encode_plain("user\nthe <|im_end|> is")


def test_template_errors_are_input_errors():
    with pytest.raises(InputError, match="take turns"):
        load("llama2").encode_chat(user("a") + user("b"))
    with pytest.raises(InputError, match="no chat template"):
        load("gpt2").encode_chat(user("a"))


@pytest.mark.parametrize("template", ["{% if %}", "{{ messages.append(1) }}", "{{ 1 / 0 }}"])
def test_a_broken_template_is_an_input_error(template, tmp_path):
    with pytest.raises(InputError, match="chat template"):
        edited("smollm2", tmp_path, chat_template=template).encode_chat(user("a"))


def test_the_default_of_several_templates_is_used(tmp_path):
    templates = [{"name": "tools", "template": "b"}, {"name": "default", "template": "a"}]
    tokenizer = edited("smollm2", tmp_path, chat_template=templates)
    assert tokenizer.decode(tokenizer.encode_chat(user(""))) == "a"


def test_truncation_and_padding_in_the_file_are_ignored(tmp_path):
    folder = shutil.copytree(ROOT / "gpt2", tmp_path / "gpt2")
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    spec["padding"] = {"strategy": {"Fixed": 4}, "direction": "Right", "pad_to_multiple_of": None}
    spec["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "<|endoftext|>"}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    encodings = load_tokenizer(open_checkpoint(folder)).encode_texts(["#", "#" * 9])
    assert [len(encoding.ids) for encoding in encodings] == [1, 9]


def test_missing_or_damaged_files_are_input_errors(tmp_path):
    folder = shutil.copytree(ROOT / "gpt2", tmp_path / "gpt2")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(InputError, match="cannot be read"):
        load_tokenizer(open_checkpoint(folder))
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        load_tokenizer(open_checkpoint(folder))


def test_a_lone_surrogate_is_an_input_error():
    with pytest.raises(InputError, match="Unicode"):
        load("gpt2").encode("a\ud800")
    with pytest.raises(InputError, match="Unicode"):
        load("gpt2").encode_pairs([("a", "a\ud800")])


def test_decodes_arrays_and_skips_the_unused_ids_of_a_padded_vocabulary():
    tokenizer = load("llama2")
    assert tokenizer.decode(np.array([*tokenizer.encode("the cat"), 303], np.int32)) == "the cat"


def test_a_template_without_a_system_role_or_with_a_thinking_mode_gives_a_plain_prompt():
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('Not supported') }}{% endif %}"
        "{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}"
    )
    chat = [{"role": "system", "content": "Be brief."}, *user("Who?")]
    assert render_chat(template, chat, {}) == "Be brief.\n\nWho?"
