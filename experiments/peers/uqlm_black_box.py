"""Score questions with UQLM against an endpoint. `experiments.endpoint_speed` runs it.

    python uqlm_black_box.py URL MODEL SCORER NLI < questions.json

The last line printed is JSON: the seconds taken, with model loading and a warm-up left out.
"""

import asyncio
import json
import sys
import time

import torch
from langchain_openai import ChatOpenAI
from uqlm import BlackBoxUQ

SAMPLES, WARM_UP = 10, 4


async def main(url: str, model: str, scorer: str, nli_name: str) -> None:
    llm = ChatOpenAI(base_url=url, model=model, api_key="none", temperature=0, max_tokens=32)
    peer = BlackBoxUQ(llm, [scorer], device="cpu", use_best=False, nli_model_name=nli_name)
    if scorer == "semantic_negentropy":
        nli = peer.scorer_objects[scorer].nli
        nli.model.to(torch.bfloat16)  # as in bayes_uq; UQLM has no option for it
        labels = nli.model.config.id2label  # UQLM assumes another model's order
        nli.label_mapping = [labels[index].lower() for index in sorted(labels)]
    questions = json.load(sys.stdin)
    for batch in ([f"{question} Briefly." for question in questions[:WARM_UP]], questions):
        began = time.perf_counter()
        result = await peer.generate_and_score(batch, SAMPLES, show_progress_bars=False)
        seconds = time.perf_counter() - began
    print(json.dumps({"seconds": seconds, "rows": len(result.data[scorer])}))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
