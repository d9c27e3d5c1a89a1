"""Each example, run small."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import tyro
from flax import nnx

from optax_ts.training import models


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))["main"]


def test_the_chain_fits_its_line():
    assert example("chain")() < 0.02


@pytest.mark.long
@pytest.mark.cifar10
@pytest.mark.parametrize("name", ["cifar10_nnx", "cifar10_linen"])
def test_cifar10_is_learned(name, cifar10_dir):
    assert example(name)(str(cifar10_dir), epochs=2, size=2000) > 0.2


@pytest.mark.long
@pytest.mark.cifar10
def test_fine_tuning_moves_only_the_last_layers(cifar10_dir):
    tuned = example("finetune")(str(cifar10_dir), size=200, pretrained=False)
    start = models.build("efficientnetv2", (32, 32, 3))
    before, after = (dict(nnx.to_flat_state(nnx.state(m, nnx.Param))) for m in (start, tuned))
    moved = {path[:2] for path in before if not np.array_equal(before[path][...], after[path][...])}
    assert {part[0] for part in moved} == {"stages", "top", "head"}
    assert {part[1] for part in moved if part[0] == "stages"} == {4, 5}


@pytest.mark.long
def test_a_sharded_run_resumes_bit_for_bit(tmp_path, capsys):
    main = example("sharded")
    main(tmp_path / "broken", stop_after=1)
    capsys.readouterr()
    resumed = main(tmp_path / "broken", stop_after=2)
    assert capsys.readouterr().out.startswith("epoch 2: test accuracy 9")
    assert len(resumed["hidden"].sharding.device_set) == jax.device_count()
    jax.tree.map(np.testing.assert_array_equal, resumed, main(tmp_path / "whole", stop_after=2))


@pytest.mark.parametrize("name", ["cifar10_nnx", "cifar10_linen", "finetune", "sharded"])
def test_the_command_line_is_built(name):
    with pytest.raises(SystemExit, match="0"):
        tyro.cli(example(name), args=["--help"])


@pytest.mark.long
def test_the_pinn_finds_its_constant():
    assert example("pinn")() == pytest.approx(0.1, rel=0.01)


@pytest.mark.long
def test_the_transformer_is_read_as_a_stack_and_sorts(capsys):
    assert example("transformer")() > 0.99
    assert "stack in out out" in capsys.readouterr().out
