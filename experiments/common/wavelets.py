"""Fixed features of an image: the first layer of a scattering transform (Bruna & Mallat, 2013)."""

import jax
import jax.numpy as jnp
import numpy as np

ANGLES, WIDTHS, CELLS, SIDE = 8, (0.8, 1.6), 7, 9
# A filter's frequency times its width, and its width over its length.
OSCILLATION, SLANT = 1.9, 0.5


def morlet_filters() -> np.ndarray:
    """Complex, with a mean of zero, of shape (side, side, filters)."""
    down, right = np.mgrid[:SIDE, :SIDE] - SIDE // 2
    filters = []
    for width in WIDTHS:
        for angle in np.arange(ANGLES) * np.pi / ANGLES:
            across = right * np.cos(angle) + down * np.sin(angle)
            along = down * np.cos(angle) - right * np.sin(angle)
            envelope = np.exp(-(across**2 + (SLANT * along) ** 2) / (2 * width**2))
            envelope /= envelope.sum()
            wave = np.exp(1j * OSCILLATION / width * across)
            filters.append(envelope * (wave - (envelope * wave).sum()))
    return np.stack(filters, axis=-1)


def pooling(pixels: int) -> np.ndarray:
    """Each cell's Gaussian weights on the pixels, half a cell wide."""
    in_cells = (np.arange(pixels) + 0.5) * CELLS / pixels
    weights = np.exp(-2 * np.subtract.outer(np.arange(CELLS) + 0.5, in_cells) ** 2)
    return weights / weights.sum(axis=1, keepdims=True)


@jax.jit
def features(images: jax.Array) -> jax.Array:
    """The roots of the pooled moduli. Each image is centred and scaled by its own values alone."""
    filters, (height, width) = morlet_filters(), images.shape[1:3]
    both = np.concatenate([filters.real, filters.imag], axis=-1).reshape(SIDE**2, -1)

    def of_image(image: jax.Array) -> jax.Array:
        padded = jnp.pad(image.reshape(height, width), SIDE // 2)
        shifts = [padded[i : i + height, j : j + width] for i, j in np.ndindex(SIDE, SIDE)]
        real, imaginary = jnp.split(jnp.einsum("pf,phw->fhw", both, jnp.stack(shifts)), 2)
        moduli = jnp.sqrt(real**2 + imaginary**2)
        pooled = jnp.einsum("ih,jw,fhw->fij", pooling(height), pooling(width), moduli)
        centered = jnp.sqrt(pooled).ravel() - jnp.sqrt(pooled).mean()
        return centered / jnp.maximum(jnp.linalg.norm(centered), 1e-6)

    return jax.lax.map(of_image, images, batch_size=20)
