"""How far to trust a language model's answer, and why."""

import lazy_loader

# The public names are listed in __init__.pyi. Loading them on first use keeps JAX out of `--help`.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
