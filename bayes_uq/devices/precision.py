"""Which precision the hardware is fastest in."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from bayes_uq.errors import InputError


def choose_dtype(name: str | None) -> np.dtype:
    """The dtype to compute in. `None` gives bfloat16 where the hardware multiplies it natively.

    Examples:
        >>> choose_dtype("float32").name
        'float32'
    """
    if name is None:
        name = "bfloat16" if jax.default_backend() != "cpu" or _cpu_has_bfloat16() else "float32"
    if name not in ("float32", "bfloat16"):
        raise InputError(f"Unknown dtype {name!r}. Choose float32 or bfloat16.")
    return jnp.dtype(name)


def _cpu_has_bfloat16() -> bool:
    cpuinfo = Path("/proc/cpuinfo")
    return cpuinfo.exists() and bool({"avx512_bf16", "amx_bf16"} & set(cpuinfo.read_text().split()))
