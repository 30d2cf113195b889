import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn.datasets import load_breast_cancer

import launcher
from launcher.examples import malt, mcmc, targets

# The group keeps these tests on one xdist worker, since each worker would otherwise compute `direct`.
pytestmark = [pytest.mark.xdist_group("mcmc"), pytest.mark.usefixtures("quick_compilation")]

VARIANCES = np.arange(1, 51) / 50


@pytest.fixture(scope="module")
def direct():
    return jax.device_get(mcmc.sample(trajectory_length=2.0, damping=1.5))


def test_draws_from_the_target_stay_draws_from_the_target_with_and_without_damping():
    target, chains = targets.gaussian(), 4000
    start = np.random.default_rng(0).normal(size=(chains, 50)) * np.sqrt(VARIANCES)

    @jax.jit
    def run(position, damping):
        move = functools.partial(malt.transition, target.log_density)
        state = malt.chains_at(target.log_density, position)
        keys = jax.random.split(jax.random.key(0), 3)
        return jax.lax.scan(lambda state, key: move(key, state, 0.2, 3, damping), state, keys)

    for end, accepted in (run(start, 0.0), run(start, 1.5)):
        assert 0.6 < accepted.mean() < 0.9
        # Without the accept test, the narrowest coordinate's variance would double.
        np.testing.assert_allclose(end.position.var(axis=0), VARIANCES, rtol=4 * np.sqrt(2 / chains))


def test_malt_finds_the_exact_moments_of_the_gaussian(direct):
    results = direct
    # In standard errors of the worst coordinate, by the job's own count of effective samples.
    ess_x, ess_x2 = (results[f"ess_per_gradient_{name}"] * 16 * 400 * 10 for name in ("x", "x2"))
    assert min(ess_x, ess_x2) > 1000
    assert np.abs(results["mean_x"] / np.sqrt(VARIANCES / ess_x)).max() < 4
    assert np.abs((results["mean_x2"] / VARIANCES - 1) / np.sqrt(2 / ess_x2)).max() < 4
    assert max(results["r_hat_x"], results["r_hat_x2"]) < 1.02
    assert 0.6 < results["acceptance_rate"] < 0.8


def test_without_damping_a_trajectory_is_leapfrog_and_its_error_the_change_in_energy():
    x, p = np.random.default_rng(0).normal(size=(2, 3, 50)) * 0.3
    log_density = targets.gaussian().log_density

    @jax.jit
    def run(x, p):
        return malt.trajectory(log_density, jax.random.key(0), malt.chains_at(log_density, x), p, 0.1, 7, 0.0)

    end, error = run(x, p)
    energy = (x**2 / VARIANCES + p**2).sum(axis=1) / 2
    for _ in range(7):
        p = p - 0.05 * x / VARIANCES
        x = x + 0.1 * p
        p = p - 0.05 * x / VARIANCES
    np.testing.assert_allclose(end.position, x, atol=1e-5)
    np.testing.assert_allclose(error, (x**2 / VARIANCES + p**2).sum(axis=1) / 2 - energy, atol=1e-4)


def test_a_free_particle_forgets_its_momentum_at_the_damping_rate():
    @jax.jit
    def run(x):
        start = malt.chains_at(lambda x: 0 * x.sum(), x)
        return malt.trajectory(lambda x: 0 * x.sum(), jax.random.key(0), start, x + 10, 0.2, 5, 1.5)

    end, error = run(jnp.zeros((1, 20_000)))
    assert end.position.mean() == pytest.approx(
        10 * 0.2 * np.exp(-1.5 * 0.2 * np.arange(1, 6)).sum(), rel=0.01
    )
    assert error == 0


def test_logistic_regression_agrees_with_importance_sampling(follow):
    features, labels = load_breast_cancer(return_X_y=True)
    x = np.c_[scipy.stats.zscore(features), np.ones(len(features))]
    mode = np.zeros(31)
    for _ in range(15):
        p = scipy.special.expit(x @ mode)
        hessian = (x.T * p * (1 - p)) @ x + np.eye(31)
        mode += np.linalg.solve(hessian, x.T @ (labels - p) - mode)
    proposal = scipy.stats.multivariate_t(mode, np.linalg.inv(hessian), df=20, seed=0)
    w = proposal.rvs(10_000)
    log_density = -np.logaddexp(0, w @ x.T * (1 - 2 * labels)).sum(axis=1) - (w**2).sum(axis=1) / 2
    weights = scipy.special.softmax(log_density - proposal.logpdf(w))
    mean, variance = weights @ w, weights @ w**2 - (weights @ w) ** 2

    follow("mcmc.md", 1, "--hparams", "chains: 8")
    results = launcher.load_runs("runs")[0].results
    np.testing.assert_allclose((results["mean_x"] - mean) / np.sqrt(variance), 0, atol=0.15)
    np.testing.assert_allclose(results["mean_x2"] - results["mean_x"] ** 2, variance, rtol=0.2)
    assert results["r_hat_x"] < 1.03


@pytest.mark.parametrize(
    "length, damping", [(0.0, 1.0), (-1.0, 1.0), (np.inf, 1.0), (1.0, -1.0), (1.0, np.nan)]
)
def test_a_bad_number_is_refused(length, damping):
    with pytest.raises(ValueError, match=f"got trajectory_length={length}, .* damping={damping}"):
        mcmc.sample(trajectory_length=length, damping=damping)


def test_a_prior_without_width_is_refused():
    with pytest.raises(ValueError, match="prior_scale must be above 0"):
        targets.logistic_regression(0.0)


def test_a_fused_grid_equals_a_direct_call_and_shows_that_damping_cures_resonance(
    project, follow, direct, record
):
    grid = launcher.grid(trajectory_length=[1, 2], damping=[0, 1.5])
    options = {"fuse": True, "workers": 1, "strict": True}
    runs = launcher.sweep("mcmc", grid, output_dir="runs/mcmc", **options)
    assert sorted(record(run)["compiled"]["programs"] for run in runs)[:3] == [0] * 3
    hmc, damped = (runs.where(trajectory_length=2, damping=damping)[0].results for damping in (0, 1.5))
    for name, value in direct.items():
        np.testing.assert_allclose(damped[name], value, rtol=0.02, atol=1e-3, err_msg=name)
    assert hmc["r_hat_x2"] > 1.1
    assert damped["ess_per_gradient_x2"] > 10 * hmc["ess_per_gradient_x2"]

    follow("mcmc.md", 0)
    assert (project.path / "mcmc.png").exists()
