"""Models as users write them, in Flax. `with_torch_models` has the same in PyTorch."""

import flax.linen as nn
import jax

CLASSES, IMAGE = 10, (28, 28, 1)
WIDE, CHANNELS = (1024, 1024), (16, 32)
VOCABULARY, TOKENS, WIDTH, HEADS, BLOCKS = 256, 32, 64, 4, 2


class MLP(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.reshape(len(x), -1)
        x = x * (1 / 255) if x.dtype == "uint8" else x
        for width in self.widths:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(CLASSES)(x)


class LeNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels, padding in (6, "SAME"), (16, "VALID"):
            x = nn.relu(nn.Conv(channels, (5, 5), padding=padding)(x))
            x = nn.max_pool(x, (2, 2), (2, 2))
        x = x.reshape(len(x), -1)
        for width in 120, 84:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(CLASSES)(x)


class ResNet(nn.Module):
    """Each stage halves the image, and has one residual block with batch normalisation."""

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def normalized(x: jax.Array, channels: int, stride: int = 1) -> jax.Array:
            x = nn.Conv(channels, (3, 3), stride, padding=1, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=not train)(x)

        for channels in CHANNELS:
            x = nn.relu(normalized(x, channels, 2))
            x = nn.relu(x + normalized(nn.relu(normalized(x, channels)), channels))
        return nn.Dense(CLASSES)(x.mean(axis=(1, 2)))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        places = self.param("places", nn.initializers.normal(0.02, "float32"), (1, TOKENS, WIDTH))
        x = nn.Embed(VOCABULARY, WIDTH)(tokens) + places
        for _ in range(BLOCKS):
            x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(CLASSES)(x.mean(axis=1))


class LanguageModel(nn.Module):
    blocks: int
    vocabulary: int = 1000
    width: int = 256

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(self.vocabulary, self.width)(tokens)
        x += self.param("places", nn.initializers.normal(0.02, "float32"), (1, *x.shape[1:]))
        for _ in range(self.blocks):
            attend = nn.MultiHeadDotProductAttention(HEADS)
            x += attend(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(self.width)(nn.gelu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.vocabulary)(nn.LayerNorm()(x))


MODELS = {
    "mlp": MLP((96, 32)),
    "wide": MLP(WIDE),
    "lenet": LeNet(),
    "resnet": ResNet(),
    "transformer": Transformer(),
}
