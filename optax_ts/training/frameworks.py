"""Taking a model of any framework apart into its weights and its other arrays, and back."""

import inspect
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from optax_ts import _trained
from optax_ts.training.errors import UserError


def accepts(function: Callable[..., Any], name: str) -> bool:
    """Says whether a function has a parameter of this name."""
    return name in inspect.signature(function).parameters


def fits(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> bool:
    """Says whether a function can be called with these arguments."""
    try:
        inspect.signature(function).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Module)


class NnxForm:
    """NNX modules, alone or in a pytree. Their `nnx.Param`s are trained; calls update the rest."""

    def __init__(self, model: Any) -> None:
        model, self._graphs = nnx.clone(model), {}
        for training in True, False:
            for module in jax.tree.leaves(model, is_leaf=_is_nnx):
                if not _is_nnx(module):
                    raise UserError(
                        f"`make_model` returned a {type(module).__name__} beside NNX modules. "
                        "Put it inside one, as an nnx.Param if it is to be trained."
                    )
                (module.train if training else module.eval)()
            self._graphs[training] = nnx.graphdef(model)

    def split(self, model: Any) -> tuple[Any, Any]:
        """Returns the trained weights and the other arrays."""
        params, others = nnx.state(model, nnx.Param, ...)
        return nnx.to_pure_dict(params), nnx.to_pure_dict(others)

    def merge(self, params: Any, others: Any, *, training: bool) -> Any:
        """Undoes `split`."""
        return nnx.merge(self._graphs[training], params, others)

    def others_after(self, model: Any, others: Any, returned: Any) -> Any:
        """Returns the other arrays after a call of the model."""
        return self.split(model)[1]

    def logits(self, model: Any, inputs: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
        """Calls a classifier on a batch. The second result is for `others_after`."""
        return model(inputs), None


class TreeForm:
    """A pytree: plain, Linen's variables, an Equinox module, or a module and its `State`.

    Its floating-point leaves are trained, but for Linen's other collections and Equinox's state.
    """

    def __init__(self, model: Any) -> None:
        self._linen = _trained.is_linen(model)
        self._stateful = _trained.has_equinox_state(model)
        tree, state = self._apart(model)
        if self._linen and (unusual := sorted(state.keys() - _trained.UNTRAINED)):
            warnings.warn(
                f"The model is taken for Linen's variables, so {unusual} will not be trained. "
                'To train them too, put them under "params".',
                stacklevel=2,
            )
        self._equinox = any(
            map(_trained.is_equinox, jax.tree.leaves(tree, is_leaf=_trained.is_equinox))
        )
        self._tree: Any = jax.tree.structure(tree)
        self._state: Any = jax.tree.structure(state)
        self._leaves = jax.tree.leaves(tree)
        kinds = _trained.weight_types(tree)
        arrays = [i for i, leaf in enumerate(self._leaves) if isinstance(leaf, kinds)]
        self._trained = [
            i for i in arrays if jax.dtypes.issubdtype(jnp.result_type(self._leaves[i]), np.inexact)
        ]
        self._fixed = sorted(set(arrays) - set(self._trained))

    def _apart(self, model: Any) -> tuple[Any, Any]:
        if self._linen:
            return model["params"], {name: v for name, v in model.items() if name != "params"}
        return model if self._stateful else (model, None)

    def split(self, model: Any) -> tuple[Any, Any]:
        """Returns the trained weights and the other arrays."""
        # Through the first model's structure, as another may hold new functions that are the same.
        leaves, state = map(jax.tree.leaves, self._apart(model))
        trained = {i: jnp.asarray(leaves[i]) for i in self._trained}
        return self._tree.unflatten(map(trained.get, range(len(leaves)))), {
            "fixed_arrays": [leaves[i] for i in self._fixed],
            "model_state": self._state.unflatten(state),
        }

    def merge(self, params: Any, others: Any, *, training: bool) -> Any:
        """Undoes `split`."""
        arrays = jax.tree.leaves((params, others["fixed_arrays"]))
        found = dict(zip(self._trained + self._fixed, arrays, strict=True))
        tree = self._tree.unflatten(found.get(i, leaf) for i, leaf in enumerate(self._leaves))
        if self._equinox and not training:
            tree = sys.modules["equinox"].nn.inference_mode(tree)
        if self._linen:
            return {"params": tree, **others["model_state"]}
        return (tree, others["model_state"]) if self._stateful else tree

    def others_after(self, model: Any, others: Any, returned: Any) -> Any:
        """Returns the other arrays, with the new state that the loss returned, if any."""
        if returned is None:
            return others
        if self._linen and isinstance(returned, Mapping):
            returned = {
                name: returned.get(name, old) for name, old in others["model_state"].items()
            }
        elif not (self._stateful and _trained.is_a(returned, "equinox.nn", "State")):
            raise UserError(
                "`loss` returned a pair. Return a scalar, or beside it only Linen's updated "
                "collections or Equinox's new State. Other figures belong in `metric`."
            )
        return others | {"model_state": self._state.unflatten(jax.tree.leaves(returned))}

    def logits(self, model: Any, inputs: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
        """Calls a classifier on a batch. The second result is for `others_after`."""
        module, state = self._apart(model)
        if not callable(module):
            raise UserError(
                f"`make_model` returned a {type(model).__name__}, which cannot be called. "
                "Pass `loss`, a function of it, a batch and a key."
            )
        if not self._equinox:
            return module(inputs), None

        def one(example: jax.Array, key: jax.Array) -> tuple[jax.Array, Any]:
            options = {"key": key} if accepts(module, "key") else {}
            if self._stateful:
                return module(example, state, **options)
            return module(example, **options), None

        keys = jax.random.split(key, len(inputs))
        return jax.vmap(one, out_axes=(0, None), axis_name="batch")(inputs, keys)


Form = NnxForm | TreeForm


def form_of(model: Any) -> Form:
    """Returns the way to handle this model, and any other that the same code builds."""
    is_nnx = any(map(_is_nnx, jax.tree.leaves(model, is_leaf=_is_nnx)))
    return NnxForm(model) if is_nnx else TreeForm(model)
