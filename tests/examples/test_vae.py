import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy.special

import launcher
from launcher.examples import flows, networks, vae

pytestmark = pytest.mark.usefixtures("quick_compilation")


def test_a_short_training_beats_independent_pixels_and_logs_as_it_goes(project, follow):
    hparams = "epochs: 30, cycles: 3, flow: @real_nvp, hidden_layers: [16], lr_factors: {20: 0}"
    run = launcher.run("vae", hparams, output_dir="runs/vae", strict=True)
    metrics = run.metrics
    assert metrics["independent_pixels"] + 2 < metrics["test_elbo"] < metrics["test_bound"]

    train, test = vae.load_images()
    on = (train.sum(axis=0) + 1) / (len(train) + 2)
    exact = np.mean(test @ np.log(on) + (1 - test) @ np.log1p(-on))
    assert metrics["independent_pixels"] == pytest.approx(exact, abs=0.3)

    assert run.results["params"]["flow"]["0"]["0"]["w"].shape == (16, 16)
    history = run.history
    np.testing.assert_array_equal(history["train_elbo"]["step"], np.arange(1, 31))
    np.testing.assert_array_equal(history["test_elbo"]["step"], [10, 20, 30])
    # Three cycles of 150 updates, each rising for 37.5 of them, seen at the last of each epoch's 15.
    np.testing.assert_allclose(history["kl_weight"]["value"], 3 * [14 / 37.5, 29 / 37.5, *8 * [1]], rtol=1e-6)
    # The rate is 0 from epoch 20 on, so the last two tests see the same model.
    assert (
        history["test_elbo"]["value"][0]
        < history["test_elbo"]["value"][1]
        == history["test_elbo"]["value"][2]
    )

    follow("vae.md", 0)
    assert (project.path / "vae.png").exists()


def test_the_bounds_lie_below_the_true_likelihood_and_many_samples_reach_it():
    rng = np.random.default_rng(0)
    posterior = dataclasses.replace(flows.masked_autoregressive(2), hidden_layers=(4,))
    params = vae.init_params(rng, posterior, pixels=6, width=5)
    params["flow"] = jax.tree.map(lambda leaf: rng.normal(0, 0.15, leaf.shape), params["flow"])
    params["encoder"][-1]["b"][2:4] = 0.4  # Wider than the prior, which keeps the weights' variance low.
    image = np.array([[1.0, 0, 0, 1, 1, 0]])

    # With two latent variables, the likelihood is an integral that a grid can do.
    axis = np.linspace(-7, 7, 141)
    z = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    logits = np.asarray(jax.jit(networks.apply_network)(params["decoder"], z))
    joint = scipy.special.log_expit(logits * (2 * image - 1)).sum(axis=1) - (z**2).sum(axis=1) / 2
    exact = scipy.special.logsumexp(joint) + np.log(0.1**2 / (2 * np.pi))

    bounds = jax.jit(functools.partial(vae.bounds, posterior, 50_000))(
        image, params, image, jax.random.key(0)
    )
    assert bounds["test_bound"] == pytest.approx(exact, abs=0.03)
    assert bounds["test_elbo"] < exact - 0.1


def test_each_key_draws_new_pixels_with_the_grey_levels_as_probabilities():
    grey = np.tile(np.array([0, 0.25, 1], np.float32), (4000, 1))
    first, second = (np.asarray(vae.binarise(jax.random.key(seed), grey)) for seed in (0, 1))
    assert set(first.flat) == {0, 1}
    assert (first != second).any()
    np.testing.assert_allclose(first.mean(axis=0), [0, 0.25, 1], atol=0.03)


def test_the_encoder_reads_the_same_draw_that_the_decoder_is_scored_on():
    # This model copies one pixel through its latent variable. On another draw it would often be wrong.
    posterior = dataclasses.replace(flows.real_nvp(1), flow_layers=0)
    params = {
        "encoder": [{"w": np.array([[2.0, 0, 0]]), "b": np.array([-1.0, -2, 0])}],
        "decoder": [{"w": np.array([[50.0]]), "b": np.zeros(1)}],
        "flow": [],
    }
    grey = np.full((1000, 1), 0.5)
    bounds = jax.jit(functools.partial(vae.bounds, posterior, 4))(grey[0], params, grey, jax.random.key(0))
    kl = (1 + np.exp(-4) - 1) / 2 + 2
    assert bounds["test_elbo"] == pytest.approx(-kl, abs=0.05)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"epochs": 0}, "epochs=0"),
        ({"width": 0}, "at least 1 unit"),
        ({"batch_size": 2000}, "Lower batch_size"),
    ],
)
def test_impossible_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        vae.train(**options)
