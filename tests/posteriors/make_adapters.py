"""Write tests/data/adapters: random LoRA adapters on two tiny checkpoints, and PEFT's logits.

From the repository's root, with PEFT 0.22.0 for the committed files:

    uv run --no-project --with torch --with peft python tests/posteriors/make_adapters.py
"""

from pathlib import Path

DATA = Path(__file__).parents[1] / "data"
OPTIONS = {
    "gpt2": {"target_modules": "all-linear", "fan_in_fan_out": True},
    "smollm2": {"target_modules": ["v_proj", "down_proj"], "use_rslora": True},
}


def main():
    import peft
    import torch
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM

    for name, options in OPTIONS.items():
        torch.manual_seed(0)
        base = AutoModelForCausalLM.from_pretrained(
            f"tests/data/checkpoints/{name}", dtype=torch.float32
        )
        config = peft.LoraConfig(
            r=2, lora_alpha=3, init_lora_weights=False, task_type="CAUSAL_LM", **options
        )
        model, folder = peft.get_peft_model(base, config).eval(), DATA / "adapters" / name
        model.save_pretrained(folder)
        (folder / "README.md").unlink()
        ids = torch.randint(3, 300, (1, 5))
        logits = model(ids).logits.detach()
        save_file({"ids": ids.int(), "logits": logits}, folder / "expected.safetensors")


if __name__ == "__main__":
    main()
