"""Random losses of a large projection: edits of the logits, shifts, several readers, reductions."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from fuzz.checking import DEVICES, Program, in_a_call

ROWS, WIDTH, CLASSES = 9, 8, 32

_lowest = lambda z: max(-1e9, float(jnp.finfo(z.dtype).min))
EDITS = dict(
    none=lambda z, bias: z,
    bias=lambda z, bias: z + bias,
    temperature=lambda z, bias: z / 0.7,
    cap=lambda z, bias: 5 * jnp.tanh(z / 5),
    padded_classes=lambda z, bias: jnp.where(jnp.arange(CLASSES) < CLASSES - 2, z, _lowest(z)),
    by_position=lambda z, bias: z * jax.lax.broadcasted_iota(jnp.float32, z.shape, 1) / 8,
    centred=lambda z, bias: z - z.mean(-1, keepdims=True),
    # These mix the rows, so they cannot be tiled.
    centred_over_rows=lambda z, bias: z - z.mean(1, keepdims=True),
    running=lambda z, bias: jnp.cumsum(z, 1) / 3,
)
ROWS_TAKEN = dict(
    all=(slice(None),) * 2,
    next=(slice(None, -1), slice(1, None)),
    previous=(slice(1, None), slice(None, -1)),
    middle=(slice(2, 7),) * 2,
    strided=(slice(None, None, 2),) * 2,
    backwards=(slice(None, None, -1), slice(None)),
)
one_hot = lambda labels: jax.nn.one_hot(labels, CLASSES, dtype=jnp.float32)
FOR_EACH_ROW = dict(
    labels=optax.softmax_cross_entropy_with_integer_labels,
    one_hot=lambda z, y: -(one_hot(y) * jax.nn.log_softmax(z)).sum(-1),
    picked=lambda z, y: jnp.take_along_axis(jax.nn.softmax(z), y[..., None], -1)[..., 0],
    flattened=lambda z, y: optax.softmax_cross_entropy_with_integer_labels(
        z.reshape(-1, CLASSES), y.ravel()
    ).reshape(y.shape),
    classes_first=lambda z, y: jax.nn.logsumexp(z.mT, 1),
    z_loss=lambda z, y: jax.nn.logsumexp(z, -1) ** 2 / 16,
    binary=lambda z, y: optax.sigmoid_binary_cross_entropy(jnp.maximum(z, -30), one_hot(y)).mean(
        -1
    ),
    some_classes=lambda z, y: jnp.sin(z[..., 3:24]).sum(-1) / 4,
    counted=lambda z, y: (z > -1e3).sum(-1, dtype="uint8").astype("float32"),
)
REDUCTIONS = dict(
    mean=lambda x, y: x.mean(1),
    masked=lambda x, y: jnp.sum(x * (y % 3 > 0).astype("float32"), 1),
    by_position=lambda x, y: (x * jnp.arange(x.shape[1], dtype="float32")).sum(1) / 8,
    last=lambda x, y: x[:, -1],
    all=lambda x, y: jnp.broadcast_to(x.sum(), (len(x),)),
)
OF_ALL_AT_ONCE = dict(
    squares=lambda z: jnp.sum(jnp.tanh(z) ** 2, (1, 2)) / 64,
    counted=lambda z: (z > -1e3).sum((1, 2), dtype="uint8").astype("float32") / 32,
)


def _term(draw):
    if name := draw("at once", *[None] * 10, *OF_ALL_AT_ONCE):
        return lambda z, labels: OF_ALL_AT_ONCE[name](z)
    of_logits, of_labels = ROWS_TAKEN[draw("rows", *["all"] * 12, "next", *ROWS_TAKEN)]
    loss = FOR_EACH_ROW[draw("loss", "labels", *FOR_EACH_ROW)]
    reduce = REDUCTIONS[draw("reduction", "mean", *REDUCTIONS)]
    loss = jax.jit(loss) if draw("in a jit", False, False, False, True) else loss
    return lambda z, labels: reduce(
        loss(z[:, of_logits], labels[:, of_labels]), labels[:, of_labels]
    )


def program(draw):
    batch = draw("batch", 1, DEVICES, DEVICES)
    project = dict(
        matmul=jnp.matmul,
        tied=lambda h, w: jnp.einsum("btd,vd->btv", h, w.T),
        weights_first=lambda h, w: jnp.einsum("dv,btd->vbt", w, h).transpose(1, 2, 0),
        flattened=lambda h, w: (h.reshape(-1, WIDTH) @ w).reshape(len(h), ROWS, CLASSES),
        in_a_jit=jax.jit(jnp.matmul),
    )[draw("product", "matmul", "matmul", "tied", "weights_first", "flattened", "in_a_jit")]
    edit = EDITS[draw("edit", *list(EDITS)[:-2] * 3, *EDITS)]
    terms = [_term(draw) for _ in range(draw("terms", 1, 1, 2))]

    widened = draw.in_half("widened", None, "logits", "after the edit")
    widen = lambda x, where: x.astype("float32") if widened == where else x

    def loss(floats, data):
        hidden, head, bias = floats
        logits = widen(edit(widen(project(hidden, head), "logits"), bias), "after the edit")
        return sum(term(logits, data["labels"]) for term in terms)

    floats = draw.normal(batch, ROWS, WIDTH), draw.normal(WIDTH, CLASSES) / 2, draw.normal(CLASSES)
    data = dict(labels=np.int32(draw.rng.integers(CLASSES - 2, size=(batch, ROWS))))
    policy = dict(tile_bytes=draw("tile_bytes", 1, 300, 600, 800, 1100))
    is_local = ("reduction", "all") not in draw.log
    return Program(in_a_call(draw, loss), floats, data, policy, (1, 2), is_local)
