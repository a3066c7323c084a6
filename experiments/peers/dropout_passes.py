"""The token decomposition of given answers by batched dropout passes in `transformers`.

`experiments.speed` runs it in the peers' own environment. Each row holds a `prompt` and its
`answer`. The last line printed is JSON: the seconds taken, loading and a warm-up left out.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers as hf

MEMBERS, BATCH_ROWS = 8, 4


@torch.inference_mode()
def decompose(model, tokenizer, rows):
    """Total and aleatoric entropy of each answer. Logits are formed at its positions only."""
    answers = [tokenizer.encode(f" {row['answer']}\n") for row in rows]
    ids = [tokenizer.encode(row["prompt"]) + a[:-1] for row, a in zip(rows, answers, strict=True)]
    batch = tokenizer.pad({"input_ids": ids}, padding_side="right", return_tensors="pt")
    hidden = model.model(batch.input_ids.repeat(MEMBERS, 1), use_cache=False).last_hidden_state
    hidden = hidden.view(MEMBERS, len(rows), *hidden.shape[1:])
    spans = [hidden[:, i, len(ids[i]) - len(a) : len(ids[i])] for i, a in enumerate(answers)]
    p = model.lm_head(torch.cat(spans, 1)).float().softmax(-1)
    parts = torch.stack(
        [torch.special.entr(p.mean(0)).sum(-1), torch.special.entr(p).sum(-1).mean(0)]
    )
    return [part.sum(-1) for part in parts.split([len(a) for a in answers], -1)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--dtype", required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--where", nargs="+", required=True, help="layers whose input is masked")
    args = parser.parse_args()

    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    model = hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.dtype).eval()
    for path in args.where:
        model.model.get_submodule(path).register_forward_pre_hook(
            lambda _, x: x[0] * torch.nn.functional.dropout(torch.ones_like(x[0][:, :1]), args.rate)
        )
    rows = [json.loads(line) for line in args.rows.read_bytes().splitlines()]
    decompose(model, tokenizer, rows[:1])
    began = time.perf_counter()
    for start in range(0, len(rows), BATCH_ROWS):
        decompose(model, tokenizer, rows[start : start + BATCH_ROWS])
    print(json.dumps({"rows": len(rows), "total": time.perf_counter() - began}))


if __name__ == "__main__":
    main()
