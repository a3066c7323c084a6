"""How far to trust a language model's answer, and why."""
