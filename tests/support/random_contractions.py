"""Random dots and convolutions, big enough to be tiled, on small whole numbers so that any order is exact."""

import jax
import jax.numpy as jnp
from jax import lax


def whole(rng, shape, dtype):
    return rng.integers(-2, 3, shape).astype(dtype)


def random_einsum(rng):
    sizes = {}
    for letters, budget in zip(
        ("ab", "ij", "kl", "mn"), rng.permutation([6, 40, 300, 1500]) * rng.uniform(0.3, 1, 4)
    ):
        count = rng.choice([0, 1, 1, 1, 2])
        for letter in letters[:count]:
            size = max(int(budget ** (1 / count) * rng.uniform(0.7, 1.3)), 1)
            sizes[letter] = max(size // 16 * 16, 2) if rng.random() < 0.4 else size
    if "k" in sizes and rng.random() < 0.15:
        sizes = {letter: min(size, 9) for letter, size in sizes.items()} | {
            "k": int(rng.integers(5000, 20000))
        }
    terms = [[x for x in group if x in sizes] for group in ("abijkl", "abklmn", "abijmn")]
    terms = ["".join(rng.permutation(term) if rng.random() < 0.5 else term) for term in terms]
    return lambda x, w: jnp.einsum("{},{}->{}".format(*terms), x, w), [
        [sizes[x] for x in term] for term in terms[:2]
    ]


def random_convolution(rng):
    def pick(*options):
        return int(rng.choice(options))

    groups, layout = pick(1, 1, 1, 2, 12), [("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW")][pick(0, 0, 1)]
    inputs, outputs = (pick(1, 3, 16, 21, 64) if groups < 12 else pick(1, 2) for _ in "io")
    sizes = {"N": pick(1, 2, 9), "H": pick(7, 18, 33), "W": pick(8, 19, 30), "C": groups * inputs}
    taps = {"H": pick(1, 2, 3, 5), "W": pick(1, 3, 4), "I": inputs, "O": groups * outputs}
    strides, padding = (pick(1, 1, 2, 3), pick(1, 1, 2)), [(pick(0, 1, 2), pick(0, 1, 3)) for _ in "hw"]
    dilation = (1, pick(1, 1, 1, 2))

    def convolve(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, None, dilation, layout, groups)

    return convolve, [[sizes[d] for d in layout[0]], [taps[d] for d in layout[1]]]


def random_use(rng, product, x, w):
    """The product with something around it that fusion will take in."""
    match rng.integers(6):
        case 0:
            return lambda x, w: (y := jnp.maximum(product(x, w), 0), y.sum(0) if y.ndim else y), (x, w)
        case 1:
            return lambda x, w: (y := product(x, w)) - y.max(-1 if y.ndim else (), keepdims=True), (x, w)
        case 2 if x.dtype.kind == "f":
            return lambda x, w: (pair := jax.vjp(product, x, w))[1](pair[0] % 2), (x, w)
        case 3:
            return lambda x: product(x, w), (x,)
        case 4:
            return lambda x, w: lax.map(lambda x: product(x, w), jnp.stack([x, -x, x % 2])), (x, w)
    return product, (x, w)
