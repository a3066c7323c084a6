"""Write tests/data/checkpoints: tiny random checkpoints, and what transformers computes from them.

This is the only file that needs torch. From the repository's root:

    uv run --no-project --with torch --with transformers python tests/make_references.py

Name families or hub ids as arguments to write only those. The committed files are from
transformers 5.27.1 and torch 2.13.0. Beside each checkpoint go `expected.safetensors` (inputs and
float32 outputs) and `expected_tokens.json` (the ids of everything in `texts.json`). For a hub
model only those two are kept, under `hub/`, with every 499th of a decoder's logits.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters

ROOT = Path(__file__).parent / "data" / "checkpoints"
VOCABULARY_STRIDE = 499

TEXTS = [
    "Who wrote Hamlet?",
    "",
    " ",
    "  two leading spaces, and trailing ones  ",
    "tabs\tand\n\nnew lines\r\n",
    "It's 3.14159, isn't it? I'LL pay $1,234,567.89 in  2024:\n\n1. first\n  2. second",
    "Naïve café, cafe\u0301, Ångström, Straße, İstanbul, ǅ, ﬁne, Ｆｕｌｌ, x² ½ ① Ⅳ",
    "Москва — столица России. ΟΔΥΣΣΕΥΣ, Ἀθῆναι",
    "東京は日本の首都です。北京欢迎你，2008年。서울특별시 ｶﾞｷﾞ",
    "القاهرة عاصمة مصر ١٢٣ שָׁלוֹם",
    "नई दिल्ली १२३ กรุงเทพมหานคร தமிழ் አዲስ አበባ",
    "👩‍👩‍👧 🇫🇷 👍🏽 𝔘𝔫𝔦 \U000e0041",
    "\u200bzero\u200bwidth\u00a0no-break\u3000wide\u2028line\ufeff\x00\x1b[0m\ufffd end \u200b",
    "def f(x):\n    return x**2  # <b>&amp;</b> {{ 1 }} \\n ▁ Ġ ##ing <0x41>",
    "a" * 120 + " short",
]
CONTROL_TEXT = "a<|im_end|> b <|endoftext|><s> c</s>d [SEP] e[MASK] <mask><|eot_id|>"
PAIRS = [
    ["Paris", "It is Paris."],
    ["Who wrote Hamlet? Shakespeare", "Who wrote Hamlet? It was Christopher Marlowe, in London."],
    ["", "東京 naïve"],
]
CHATS = [
    [{"role": "user", "content": "Who wrote Hamlet?"}],
    [
        {"role": "system", "content": 'Be brief & say "<ok>", café.'},
        {"role": "user", "content": " 東京?\n"},
        {"role": "assistant", "content": "Tokyo."},
        {"role": "user", "content": "\nAnd {{ 2 + 2 }} in  2024?"},
    ],
]
SENTENCES = ["The capital of France is Paris, and Marie Curie worked there for many years."]
CORPUS = [
    *SENTENCES,
    "Who wrote Hamlet? What is the answer to the question? The answer is that it is in the text.",
    "system user assistant " * 3 + "yes no True False there then other another nation station",
]

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
INST = """\
{% set has_system = messages[0].role == 'system' %}
{% for m in messages[1 if has_system else 0:] %}
    {% if m.role != loop.cycle('user', 'assistant') %}
        {{- raise_exception('Users and the assistant must take turns.') -}}
    {% elif m.role == 'user' %}
        {{- bos_token + '[INST] ' -}}
        {% if loop.first and has_system %}
            {{- '<<SYS>>\\n' + messages[0].content + '\\n<</SYS>>\\n\\n' -}}
        {% endif %}
        {{- m.content.strip() + ' [/INST]' -}}
    {% else %}
        {{- ' ' + m.content.strip() + ' ' + eos_token -}}
    {% endif %}
{% endfor %}"""
HEADERS = """\
{{- bos_token }}Century {{ strftime_now('%Y')[:2] }}
{% if tools is not none %}{{ raise_exception('No tools.') }}{% endif %}
{% for m in messages %}
    {% if not m.content %}{% continue %}{% endif %}
<|start_header_id|>{{ m.role }}<|end_header_id|>

    {% if m.role == 'assistant' %}
{% generation %}{{ m.content }}{% endgeneration %}
    {% else %}
{{ m | tojson(indent=1) if m.role == 'system' else m.content | trim }}
    {% endif %}
<|eot_id|>
{%- endfor %}
{% if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}"""

TURNS = """\
{{ bos_token }}{% for m in messages %}
<start_of_turn>{{ 'model' if m.role == 'assistant' else m.role }}
{{ m.content | trim }}<end_of_turn>
{% endfor %}{% if add_generation_prompt %}<start_of_turn>model
{% endif %}"""
WORDS = (  # how Llama 3 and Qwen split text, which differ in the digits that stay together
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}DIGITS"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def write_json(path, value):
    path.write_text(json.dumps(value) + "\n")


def byte_level(specials, *, pattern=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    if pattern:
        split = splitters.Split(Regex(pattern), "isolated")
        tokenizer.pre_tokenizer = splitters.Sequence([split, tokenizer.pre_tokenizer])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


def start_with(tokenizer, bos):
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", f"{bos} $A {bos}:1 $B:1", [(bos, tokenizer.token_to_id(bos))]
    )


def byte_fallback(specials):
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("i", "s"), ("▁", "is"), ("▁", "a"), ("▁", "▁")]
    pieces = [*specials, *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += [*"▁abcdefghijklmnopqrstuvwxyz.,?[]/<>", *("".join(pair) for pair in merges)]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(specials)
    return tokenizer


def llama2_tokenizer(folder):
    """Laid out as Llama 2's own file is: spaces are handled by the normaliser."""
    tokenizer = byte_fallback(["<unk>", "<s>", "</s>"])
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    start_with(tokenizer, "<s>")
    return tokenizer, {
        "tokenizer_class": "LlamaTokenizer",
        "legacy": False,
        "bos_token": {"__type": "AddedToken", "content": "<s>", "normalized": False},
        "eos_token": "</s>",
        "chat_template": INST,
    }


def llama3_tokenizer(folder):
    specials = ["<|begin_of_text|>", "<|start_header_id|>", "<|eot_id|>", "<|end_header_id|>"]
    tokenizer = byte_level(specials, pattern=WORDS.replace("DIGITS", "{1,3}"))
    start_with(tokenizer, specials[0])
    (folder / "chat_template.jinja").write_text(HEADERS)
    return tokenizer, {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": specials[0],
        "eos_token": specials[2],
    }


def smollm2_tokenizer(folder):
    return byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>"]), {
        "tokenizer_class": "GPT2Tokenizer",
        "bos_token": "<|im_start|>",
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }


def qwen_tokenizer(folder):
    specials = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = byte_level(specials, pattern=WORDS.replace("DIGITS", ""))
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer, {
        "tokenizer_class": "Qwen2Tokenizer",
        "bos_token": None,
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }


def gemma_tokenizer(folder):
    roles = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos", "unk", "mask")}
    tokenizer = byte_fallback([*roles.values(), "<start_of_turn>", "<end_of_turn>"])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = splitters.Split(" ", "merged_with_previous")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    start_with(tokenizer, "<bos>")
    return tokenizer, {"tokenizer_class": "GemmaTokenizer", "chat_template": TURNS, **roles}


def gpt2_tokenizer(folder):
    return byte_level(["<|endoftext|>"]), {}


def roberta_tokenizer(folder):
    tokenizer = byte_level(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    return tokenizer, {}


def wordpiece_tokenizer(folder):
    """Only a vocab.txt, as many BERT checkpoints have."""
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,?[]HPW"]
    pieces += ["the", "is", "paris", "who", *(f"##{letter}" for letter in letters)]
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
    return None, {"do_lower_case": folder.name != "bert"}


def deberta_tokenizer(folder):
    """As in the real one, the special tokens are also pieces of the model, with the top score."""
    specials = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "[MASK]"]
    words = sorted({"▁" + word.strip(".,?") for word in " ".join(CORPUS).split()})
    pieces = [(token, 0.0) for token in specials] + [(word, -3.0) for word in words]
    pieces += [(character, -5.0) for character in ["▁", *map(chr, range(33, 127))]]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(folder / "tokenizer.json"))
    return hf.DebertaV2Tokenizer.from_pretrained(folder).backend_tokenizer, {
        "tokenizer_class": "DebertaV2Tokenizer",
        "bos_token": "[CLS]",
        "eos_token": "[SEP]",
    }


SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
LLAMA = dict(SIZES, vocab_size=300, max_position_embeddings=256, rms_norm_eps=1e-2)
NLI_LABELS = dict(enumerate(["contradiction", "entailment", "neutral"]))
ENCODER = dict(SIZES, layer_norm_eps=1e-2, id2label=NLI_LABELS)
LLAMA3_ROPE = {  # of its four frequencies one is kept, one blended and two are scaled
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
GROUPED = LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 312}
WINDOWED = GROUPED | {"head_dim": 8, "sliding_window": 4}  # shorter than the inputs
GEMMA = WINDOWED | {"query_pre_attn_scalar": 5}
GEMMA3 = GEMMA | {
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 100.0, "factor": 8.0},
    },
}
VISION = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 1, "image_size": 4, "patch_size": 2}
DECODERS = {
    "mistral": (hf.MistralConfig(**WINDOWED), llama2_tokenizer, torch.bfloat16),
    "qwen2": (
        hf.Qwen2Config(**GROUPED, use_sliding_window=True, sliding_window=4, max_window_layers=1),
        qwen_tokenizer,
        torch.bfloat16,
    ),
    "qwen3": (
        hf.Qwen3Config(**GROUPED, head_dim=8, tie_word_embeddings=True),
        qwen_tokenizer,
        torch.bfloat16,
    ),
    "gemma2": (
        hf.Gemma2Config(**GEMMA, attn_logit_softcapping=2.0, final_logit_softcapping=3.0),
        gemma_tokenizer,
        torch.bfloat16,
    ),
    "gemma3": (hf.Gemma3TextConfig(**GEMMA3), gemma_tokenizer, torch.bfloat16),
    "gemma3-vision": (  # as from 4B up
        hf.Gemma3Config(text_config=GEMMA3, vision_config=VISION, mm_tokens_per_image=4),
        None,
        torch.bfloat16,
    ),
    "llama2": (hf.LlamaConfig(**LLAMA | {"vocab_size": 304}), llama2_tokenizer, torch.float16),
    "llama3": (
        hf.LlamaConfig(
            **LLAMA | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
            attention_bias=True,
            mlp_bias=True,
            rope_parameters=LLAMA3_ROPE,
            bos_token_id=0,
            eos_token_id=[1, 2],
        ),
        llama3_tokenizer,
        torch.bfloat16,
    ),
    "smollm2": (
        hf.LlamaConfig(
            **LLAMA | {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2},
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "default", "rope_theta": 50.0},
        ),
        smollm2_tokenizer,
        torch.bfloat16,
    ),
    "gpt2": (
        hf.GPT2Config(
            **{
                "n_embd": 16,
                "n_inner": 24,
                "n_layer": 2,
                "n_head": 2,
                "n_positions": 128,
                "vocab_size": 300,
            },
            layer_norm_epsilon=1e-2,
            bos_token_id=0,
            eos_token_id=0,
        ),
        gpt2_tokenizer,
        torch.float32,
    ),
}
ENCODERS = {
    "bert": (
        hf.BertConfig(**ENCODER, vocab_size=96, max_position_embeddings=96),
        wordpiece_tokenizer,
    ),
    "roberta": (
        hf.RobertaConfig(**ENCODER, vocab_size=300, max_position_embeddings=98, type_vocab_size=1),
        roberta_tokenizer,
    ),
    "distilbert": (
        hf.DistilBertConfig(
            **{"dim": 16, "hidden_dim": 24, "n_layers": 2, "n_heads": 2, "vocab_size": 96},
            max_position_embeddings=96,
            activation="relu",
            id2label=NLI_LABELS,
        ),
        wordpiece_tokenizer,
    ),
    "deberta-v3": (
        hf.DebertaV2Config(
            **ENCODER,
            vocab_size=144,
            pooler_hidden_size=16,
            relative_attention=True,
            position_buckets=16,
            norm_rel_ebd="layer_norm",
            share_att_key=True,
            pos_att_type=["p2c", "c2p"],
            position_biased_input=False,
        ),
        deberta_tokenizer,
    ),
}
HEADS = {  # by the suffix of the folder's name
    "": hf.AutoModelForSequenceClassification,
    "-token": hf.AutoModelForTokenClassification,
    "-pooled": hf.AutoModel,
}
HUB = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": hf.AutoModelForCausalLM,
    "HuggingFaceTB/SmolLM2-360M-Instruct": hf.AutoModelForCausalLM,
    "openai-community/gpt2": hf.AutoModelForCausalLM,
    "cross-encoder/nli-deberta-v3-small": hf.AutoModelForSequenceClassification,
    "google-bert/bert-base-uncased": hf.AutoModel,
    "dslim/bert-base-NER": hf.AutoModelForTokenClassification,
    "FacebookAI/roberta-base": hf.AutoModel,
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        hf.AutoModelForSequenceClassification
    ),
    "sentence-transformers/all-MiniLM-L6-v2": hf.AutoModel,
}


def fresh_folder(name):
    shutil.rmtree(ROOT / name, ignore_errors=True)
    (ROOT / name).mkdir(parents=True)
    return ROOT / name


def write_model(folder, auto, config, dtype, **options):
    """transformers' own zero biases, unit norms and small weights would hide most mistakes."""
    torch.manual_seed(0)
    model = auto.from_config(config)
    for name, parameter in model.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        parameter.normal_(float(is_scale), 0.3)
    model.to(dtype).save_pretrained(folder, **options)


def write_tokenizer(folder, make):
    tokenizer, config = make(folder)
    if tokenizer is not None:
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", config)
    write_tokens(folder, hf.AutoTokenizer.from_pretrained(folder))


def write_tokens(folder, tokenizer):
    texts = [tokenizer(text).input_ids for text in [*TEXTS, CONTROL_TEXT]]
    pairs = tokenizer(*map(list, zip(*PAIRS, strict=True)), return_token_type_ids=True)
    expected = {
        "texts": texts,
        "bare": [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS],
        "decoded": tokenizer.batch_decode(
            texts, skip_special_tokens=True, clean_up_tokenization_spaces=False
        ),
        "pairs": pairs.input_ids,
        "pair_types": pairs.token_type_ids,
        "chats": [
            tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
            for chat in (CHATS if tokenizer.chat_template else [])
        ],
        "bos_id": tokenizer.bos_token_id,
        "eos_id": tokenizer.eos_token_id,
    }
    write_json(folder / "expected_tokens.json", expected)


def write_outputs(folder, source, auto, inputs, *, stride=1):
    # The default attention leaves out Gemma 2's cap on the scores.
    model = auto.from_pretrained(source, dtype=torch.float32, attn_implementation="eager").eval()
    output = model(**inputs)
    if auto is hf.AutoModel:
        mask = inputs["attention_mask"][..., None]
        logits = (output.last_hidden_state * mask).sum(1) / mask.sum(1)
    else:
        logits = output.logits[..., ::stride]
    tensors = {name: value.int() for name, value in inputs.items()}
    save_file(tensors | {"logits": logits.contiguous()}, folder / "expected.safetensors")


def write_decoder(name):
    config, make_tokenizer, dtype = DECODERS[name]
    folder = fresh_folder(name)
    shard_size = "15KB" if name == "llama3" else "1GB"
    write_model(folder, hf.AutoModelForCausalLM, config, dtype, max_shard_size=shard_size)
    if name == "llama3":  # Meta's files have the older spelling; the others keep the newer one
        saved = json.loads((folder / "config.json").read_text())
        saved["rope_scaling"] = saved.pop("rope_parameters")
        saved["rope_theta"] = saved["rope_scaling"].pop("rope_theta")
        (folder / "config.json").write_text(json.dumps(saved, indent=2) + "\n")
    if name == "gemma3":  # Google's files have the older spelling too
        saved = json.loads((folder / "config.json").read_text())
        saved = {key: value for key, value in saved.items() if "layer_types" not in key}
        del saved["rope_parameters"], saved["_sliding_window_pattern"]
        saved |= {"rope_theta": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
        saved |= {"rope_local_base_freq": 10.0, "sliding_window_pattern": 2}
        (folder / "config.json").write_text(json.dumps(saved, indent=2) + "\n")
    if make_tokenizer:
        write_tokenizer(folder, make_tokenizer)
    ids = torch.randint(config.get_text_config().vocab_size, (2, 10))
    write_outputs(folder, folder, hf.AutoModelForCausalLM, {"input_ids": ids})


def write_encoder(name):
    config, make_tokenizer = ENCODERS[name]
    for suffix, auto in HEADS.items():
        folder = fresh_folder(name + suffix)
        write_model(folder, auto, config, torch.float16 if suffix else torch.float32)
        if not suffix:
            write_tokenizer(folder, make_tokenizer)
        position = torch.arange(40).expand(2, -1)
        mask = position < torch.tensor([[40], [23]])
        ids = torch.where(mask, torch.randint(5, config.vocab_size, (2, 40)), config.pad_token_id)
        inputs = {"input_ids": ids, "attention_mask": mask.long()}
        if name == "bert":
            inputs["token_type_ids"] = (position >= 9).long()
        write_outputs(folder, folder, auto, inputs)


def write_hub(name):
    folder = fresh_folder("hub/" + name.replace("/", "--"))
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    write_tokens(folder, tokenizer)
    if HUB[name] is hf.AutoModelForCausalLM:
        inputs = {"input_ids": tokenizer(SENTENCES, return_tensors="pt").input_ids}
        write_outputs(folder, name, HUB[name], inputs, stride=VOCABULARY_STRIDE)
        return
    # DeBERTa's position buckets become logarithmic only past 128 tokens.
    premise = SENTENCES[0] * (12 if "deberta" in name else 1)
    inputs = tokenizer(
        [premise, "Paris"], ["Curie lived in France.", "Rome"], padding=True, return_tensors="pt"
    )
    write_outputs(folder, name, HUB[name], dict(inputs))


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    hf.logging.disable_progress_bar()
    texts = {"texts": TEXTS, "control": CONTROL_TEXT, "pairs": PAIRS, "chats": CHATS}
    write_json(ROOT / "texts.json", texts)
    for name in sys.argv[1:] or [*DECODERS, *ENCODERS, *HUB]:
        write = write_decoder if name in DECODERS else write_encoder
        (write_hub if name in HUB else write)(name)
