"""The prompts that the speed benchmark runs. A newline ends an answer."""

from pathlib import Path

from experiments.runner import read_jsonl

_EXAMPLES = [
    ("What is the capital of Italy?", "Rome"),
    ("Which gas do plants take in for photosynthesis?", "carbon dioxide"),
    ("Who wrote the play Hamlet?", "William Shakespeare"),
    ("How many legs does a spider have?", "eight"),
    ("What force keeps the planets in orbit?", "gravity"),
]
_FEW_SHOT = "".join(f"Question: {question}\nAnswer: {answer}\n" for question, answer in _EXAMPLES)


def _pose(row: dict) -> dict:
    lead = f"Passage: {row['context']}\nGive a short answer.\n" if "context" in row else _FEW_SHOT
    prompt = f"{lead}Question: {row['question']}\nAnswer:"
    return {"id": row["id"], "question": row["question"], "prompt": prompt}


def load_workloads(data: Path) -> dict[str, list[dict]]:
    """256 few-shot questions, 32 reading passages, and other rows of both kinds to warm up on."""
    sciq, xquad = read_jsonl(data / "sciq/test.jsonl"), read_jsonl(data / "xquad_en/test.jsonl")
    chosen = {
        "few-shot": sciq[:256],
        "passages": xquad[::16][:32],
        "warm-up": xquad[8::160] + sciq[-12:],
    }
    return {name: [_pose(row) for row in rows] for name, rows in chosen.items()}
