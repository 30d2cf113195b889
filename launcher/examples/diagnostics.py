"""Convergence diagnostics in `jax.numpy`, so that a job which returns them can be one program.

Both take an array of shape (draws, chains, ...) and give one number for each coordinate. They are ArviZ's
`rhat(method="split")` and `ess(method="mean")`.
"""

import jax
import jax.numpy as jnp


def _split(samples: jax.Array) -> jax.Array:
    """Each chain's halves as two chains, so that a drift within a chain shows as disagreement."""
    half = len(samples) // 2
    if samples.ndim < 2 or half < 2:
        raise ValueError(f"Expected (draws, chains, ...) with at least 4 draws, but got {samples.shape}.")
    return jnp.concatenate([samples[:half], samples[-half:]], axis=1)


def _variances(samples: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean variance within a chain, and the target's variance as estimated from all chains."""
    within = samples.var(axis=0, ddof=1).mean(axis=0)
    between = samples.mean(axis=0).var(axis=0, ddof=1)
    return within, within * (1 - 1 / len(samples)) + between


@jax.jit
def r_hat(samples: jax.Array) -> jax.Array:
    """Split R-hat, which falls to 1 as the chains come to agree."""
    within, pooled = _variances(_split(samples))
    return jnp.sqrt(pooled / within)


@jax.jit
def effective_sample_size(samples: jax.Array) -> jax.Array:
    """How many independent draws would estimate the mean as well as all of these."""
    samples = _split(samples)
    draws, chains = samples.shape[:2]
    within, pooled = _variances(samples)
    spectrum = jnp.fft.rfft(samples - samples.mean(axis=0), n=2 * draws, axis=0)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    covariance = jnp.fft.irfft(power, axis=0)[:draws] / draws
    correlation = (1 - (within - covariance) / pooled).at[0].set(1)

    # Geyer's rule: the sums of neighbouring lags are positive and falling in a reversible chain, so from the
    # first that is not positive there is only noise. Masks stand in for a loop of unknown length.
    count = max((draws - 1) // 2, 1)
    even = correlation[: 2 * count : 2]
    pairs = even + correlation[1 : 2 * count : 2]
    kept = jax.lax.cummin(pairs.at[-1].set(0), axis=0)
    cut = jnp.argmax(kept <= 0, axis=0, keepdims=True)
    # Half of the first dropped pair steadies the estimate for chains that alternate in sign.
    tail = jnp.take_along_axis(jnp.where(pairs >= 0, even, jnp.maximum(even, 0)), cut, axis=0)[0]
    time = 2 * jnp.maximum(kept, 0).sum(axis=0) - 1 + tail

    total = draws * chains
    return jnp.where(pooled > 0, total / jnp.maximum(time, 1 / jnp.log10(total)), jnp.nan)
