"""Laplace posteriors in each library. Each function imports its own.

The first three return one job: prior variance 1, then probit probabilities for the new inputs.
"""

from typing import Any

import numpy as np

from row import Job

# laplace-torch's quickest batches for LeNet. Its predictions' work grows with the square of theirs.
FITTED_AT_ONCE, PREDICTED_AT_ONCE = 256, 4


def jaxgibbs(
    layers: list[Any], x: Any, y: Any, new: Any, structure: str, alpha: float, link: Any = "probit"
) -> Job:
    import jax

    from jaxgibbs import networks, posterior

    net = networks.mlp([len(bias) for _, bias in layers], activation=jax.nn.tanh)
    params = {f"Dense_{k}": {"kernel": w, "bias": b} for k, (w, b) in enumerate(layers)}

    def job() -> Any:
        curvature = posterior.gauss_newton(net, {"params": params}, (x, y), structure=structure)
        post = posterior.laplace(curvature, alpha=alpha)
        return posterior.predict(post, new, link=link).probabilities

    return job


def laplace_torch(layers: list[Any], x: Any, y: Any, new: Any, structure: str, _: float) -> Job:
    import torch
    from laplace import Laplace

    modules = []
    for kernel, bias in layers:
        linear = torch.nn.Linear(*kernel.shape)
        linear.weight.data, linear.bias.data = torch.tensor(kernel.T.copy()), torch.tensor(bias)
        modules += [linear, torch.nn.Tanh()]
    model = torch.nn.Sequential(*modules[:-1])
    data = torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y))
    name = {"dense": "full", "kronecker": "kron", "diagonal": "diag"}[structure]

    def job() -> Any:
        fitted = Laplace(model, "classification", subset_of_weights="all", hessian_structure=name)
        fitted.fit(torch.utils.data.DataLoader(data, batch_size=128))
        batches = torch.tensor(new).split(128)
        return torch.cat([fitted(each, link_approx="probit") for each in batches]).detach()

    return job


def laplax(layers: list[Any], x: Any, y: Any, new: Any, structure: str, _: float) -> Job:
    import jax
    from laplax.curv.cov import create_posterior_fn
    from laplax.curv.ggn import create_ggn_mv
    from laplax.eval import pushforward

    def model(input: Any, params: Any) -> Any:
        for kernel, bias in params[:-1]:
            input = jax.nn.tanh(input @ kernel + bias)
        return input @ params[-1][0] + params[-1][1]

    def job() -> Any:
        product = create_ggn_mv(model, params, {"input": x, "target": y}, "cross_entropy")
        steps = [pushforward.lin_setup, pushforward.lin_pred_mean, pushforward.lin_pred_var]
        predict = pushforward.set_lin_pushforward(
            model,
            params,
            create_posterior_fn("full", jax.jit(product), params),
            {"prior_prec": 1.0},
            pushforward_fns=steps,
            key=jax.random.key(0),
        )
        found = jax.vmap(predict)(new)
        return jax.nn.softmax(found["pred_mean"] / (1 + np.pi / 8 * found["pred_var"]) ** 0.5)

    params, x, y, new = jax.tree.map(jax.numpy.asarray, (layers, x, y, new))
    return job


def fitted_lenet(params: Any, x: Any, y: Any) -> Any:
    """laplace-torch's Kronecker posterior, for the weights of `models.LeNet`."""
    import torch
    from laplace import Laplace

    import with_torch_models

    model = with_torch_models.lenet(batched=False)
    layers = [each for each in model if hasattr(each, "weight")]
    for layer, name in zip(layers, sorted(params), strict=True):
        kernel, bias = np.array(params[name]["kernel"]), np.array(params[name]["bias"])
        if name == "Dense_0":  # PyTorch flattens an image with its channels first
            kernel = kernel.reshape(25, -1, len(bias)).swapaxes(0, 1).reshape(kernel.shape)
        kernel = kernel.transpose(3, 2, 0, 1) if kernel.ndim == 4 else kernel.T
        layer.weight.data, layer.bias.data = torch.tensor(kernel.copy()), torch.tensor(bias)
    data = torch.utils.data.TensorDataset(_images(x), torch.tensor(np.asarray(y, np.int64)))
    fitted = Laplace(model, "classification", subset_of_weights="all", hessian_structure="kron")
    fitted.fit(torch.utils.data.DataLoader(data, batch_size=FITTED_AT_ONCE))
    return fitted


def tune(fitted: Any) -> None:
    """By evidence, with one prior precision for each array of weights."""
    fitted.optimize_prior_precision(pred_type="glm", method="marglik", prior_structure="layerwise")


def probabilities(fitted: Any, x: Any) -> np.ndarray:
    batches = _images(x).split(PREDICTED_AT_ONCE)
    return np.vstack([fitted(each, link_approx="probit").detach().numpy() for each in batches])


def _images(x: Any) -> Any:
    import torch

    return torch.tensor(np.asarray(x).transpose(0, 3, 1, 2).copy())
