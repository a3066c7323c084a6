"""Time `transformers.generate` on a random Llama: a greedy answer and samples for each prompt.

Reads a job as JSON on standard input, and prints the result as JSON. Greedy decoding and sampling
are separate calls, so each gets its own best batch size, which one batch of each size decides.
"""

import json
import sys
import time

import torch
import transformers

job = json.load(sys.stdin)
device = "cuda" if torch.cuda.is_available() else "cpu"
config = transformers.AutoConfig.for_model(**job["config"], eos_token_id=None, bos_token_id=None)
with torch.device(device):
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="sdpa"
    ).eval()
prompts = torch.tensor(job["prompts"], device=device)
MODES = {
    "greedy": {"do_sample": False},
    "samples": {"do_sample": True, "top_k": 0, "num_return_sequences": job["samples"]},
}


def seconds(ids, batch, options):
    began = time.perf_counter()
    for part in ids.split(batch):
        made = model.generate(
            part, attention_mask=torch.ones_like(part), max_new_tokens=job["tokens"], **options
        ).cpu()
        assert made.shape[1] == part.shape[1] + job["tokens"]
    return time.perf_counter() - began


result = {"transformers": transformers.__version__, "torch": torch.__version__, "seconds": 0}
for mode, options in MODES.items():
    seconds(prompts[:2], 2, options)
    tried = {}
    for batch in job["batches"][mode]:
        try:
            tried[batch] = seconds(prompts[:batch], batch, options) / len(prompts[:batch])
        except torch.OutOfMemoryError:
            tried[batch] = None
        torch.cuda.empty_cache()
        print(mode, batch, tried[batch], file=sys.stderr, flush=True)
    best = min((batch for batch in tried if tried[batch]), key=tried.get)
    taken = seconds(prompts, best, options)
    result[mode] = {"seconds_a_prompt": tried, "batch": best, "seconds": taken}
    result["seconds"] += taken
print(json.dumps(result))
