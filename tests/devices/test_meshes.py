"""Four virtual devices, and two real processes on loopback, against one device."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.devices.jobs import METHODS, QUESTIONS


def start(job, folder, devices, **variables):
    variables |= {
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": devices,
        "JAX_DISABLE_MOST_OPTIMIZATIONS": 1,
        "JAX_COMPILATION_CACHE_DIR": folder / "compiled",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    environment = {k: v for k, v in os.environ.items() if "proxy" not in k.lower()}
    return subprocess.Popen(
        [sys.executable, "-m", "tests.devices.jobs", job, folder],
        env=environment | {name: str(value) for name, value in variables.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=900)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


def run_jobs(folder):
    (folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in QUESTIONS))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    step = {  # what `srun` sets
        "SLURM_JOB_ID": 1,
        "SLURM_STEP_NODELIST": "127.0.0.1",
        "SLURM_NTASKS": 2,
        "SLURM_LOCALID": 0,
        "JAX_COORDINATOR_PORT": port,
        "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{port}",
    }
    finish(*(start("hosts", folder, 2, SLURM_PROCID=number, **step) for number in range(2)))
    (folder / "log").write_text(*finish(start("devices", folder, 4)))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_method_and_score_give_the_results_of_one_device(tmp_path):
    run_jobs(tmp_path)  # once, and so in one test

    [one] = read(tmp_path / "one.json")
    assert one["shares"] == {"members": 1, "weights": 1, "cache": 1, "copies": 1}
    for run, copies in (("devices", 2), ("hosts-0", 1), ("hosts-1", 1)):
        [found] = read(tmp_path / f"{run}.json")
        assert found["shares"] == {"members": 1 / 4, "weights": 0.5, "cache": 0.5, "copies": copies}
        for name in METHODS:
            assert np.ptp(one[name], axis=0).max() > 1e-4, name
            np.testing.assert_allclose(found[name], one[name], atol=1e-4, err_msg=f"{run} {name}")
    [found] = read(tmp_path / "devices.json")
    for name in ("accelerator", "resumed"):
        np.testing.assert_allclose(found[name], one[name], atol=1e-4, err_msg=name)

    expected = read(tmp_path / "one.jsonl")
    assert [row["question"] for row in expected] == [row["question"] for row in QUESTIONS]
    for run in ("devices", "hosts", "hosts-wide", "resumed"):
        for row, wanted in zip(read(tmp_path / f"{run}.jsonl"), expected, strict=True):
            assert row == wanted | {"scores": pytest.approx(wanted["scores"], abs=1e-4)}, run

    # Killed on two hosts after two steps, and finished on one, with another mesh.
    steps = [line[:6] for line in (tmp_path / "log").read_text().splitlines() if "loss" in line]
    assert steps == [f"Step {step}" for step in (1, 2, 3, 4, 3, 4)]
    whole, resumed = (load_file(*tmp_path.glob(f"{run}/weights-*")) for run in ("whole", "resumed"))
    for name, weight in whole.items():
        np.testing.assert_allclose(resumed[name], weight, atol=1e-4, err_msg=name)
