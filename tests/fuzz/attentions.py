"""Random attention: its layout, its masks and their sources, its other edits, and near misses."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from fuzz.checking import DEVICES, Program, in_a_call

FILLS = -np.inf, float(np.finfo(np.float32).min), -1e30, -1e9, -1e9, -1e6, -1e4
BANDS = "causal", "causal", "causal", "tril", "window", "xor", "strict", "ahead", "two_sided"
PADDINGS = "lengths", "right", "left", "random_keys", "rows", "both", "segments", "heads", "ones"


def _mask(xp, kind, rows, keys, data):
    """Booleans that broadcast to `[batch, heads, rows, keys]`. `xp` is NumPy or jax.numpy."""
    row, key = xp.arange(rows, dtype="int32")[:, None], xp.arange(keys, dtype="int32")[None]
    tri = lambda k=0: xp.tri(rows, keys, k, dtype=bool)
    count = lambda: data["lengths"][:, None, None, None]
    return {
        "causal": lambda: row >= key,
        "tril": lambda: xp.tril(xp.ones((1, 1, rows, keys), "float32")) > 0,
        "window": lambda: (row - key >= 0) & (row - key < 5),
        "xor": lambda: tri() ^ xp.tril(tri(), -3),
        "strict": lambda: ~(row <= key),
        "ahead": lambda: tri(keys - rows + 2),
        "two_sided": lambda: (key > row - 4) & (key <= row + 2),
        "lengths": lambda: key < count(),
        "right": lambda: (data["valid"] > 0)[:, None, None],
        "left": lambda: count() >= keys - key,
        "random_keys": lambda: data["random"][:, :1, :1],
        "rows": lambda: row <= count(),
        "both": lambda: (row < count()) & (key < count()),
        "segments": lambda: (row < count()) == (key < count()),
        "heads": lambda: data["random"],
        "ones": lambda: xp.ones((1, 1, 1, keys), "int32") > 0,
    }[kind]()


class _Attention:
    def __init__(self, draw, route):
        self.draw, self.route, self.is_local = draw, route, True
        self.batch = draw("batch", 1, DEVICES, DEVICES)
        self.key_heads, self.groups = draw("heads", (2, 1), (2, 1), (2, 2), (1, 4), (1, 1))
        self.rows, self.keys = draw("lengths", (16, 16), (16, 16), (17, 17), (16, 21), (20, 16))
        self.heads = self.key_heads * self.groups
        lengths = draw.rng.integers(draw("fewest keys", 0, 1, 1), self.keys + 1, self.batch)
        self.data = dict(
            lengths=np.int32(lengths),
            valid=np.int32(np.arange(self.keys) < lengths[:, None]),
            random=draw.rng.random((self.batch, self.heads, self.rows, self.keys)) < 0.6,
            kept=draw.rng.random((self.batch, self.heads, self.rows, self.keys)) < 0.8,
        )
        self.selected = np.ones((self.batch, self.heads, self.rows, self.keys), bool)

    def hiding(self, kinds):
        """An edit, as a function of the scores, the bias and the data."""
        draw, sizes = self.draw, (self.rows, self.keys)
        whole = lambda xp, data: functools.reduce(
            xp.logical_and, (_mask(xp, kind, *sizes, data) for kind in kinds)
        )
        known = whole(np, self.data)
        known = known.reshape((1,) * (4 - known.ndim) + known.shape)
        source = draw(f"source of {kinds}", *["traced"] * 4, "numpy", "closed", "argument")
        self.is_local &= source in ("traced", "argument") or len(known) == 1
        self.data[name := f"mask{len(self.data)}"], closed = known, jnp.asarray(known)
        keep = dict(
            traced=lambda data: whole(jnp, data),
            numpy=lambda data: known,
            closed=lambda data: closed,
            argument=lambda data: data[name],
        )[source]
        lowest = [float(jnp.finfo(draw.half).min)] * 4 if draw.half else []
        constant = draw.held(draw("fill", *FILLS, *lowest))
        finite = ["one_minus", "integers", *["not_a_mask"] * bool(constant > -1e30)] * bool(
            constant > -np.inf
        )
        names = [*["where"] * 5, "inverted", "added", "added", "subtracted", *finite]
        how = draw("spelling", *names, *names, "summed", "mild")
        if how in ("where", "inverted"):
            self.selected &= known
        return lambda s, bias, data: self.spellings(s.dtype, constant)[how](s, keep(data))

    def spellings(self, dtype, constant):
        fill, zero = dtype.type(constant), dtype.type(0)
        floats = lambda mask: jnp.asarray(mask).astype(dtype)
        ramp = lambda: jnp.arange(self.keys, dtype=dtype)
        # Half would round its sum with a fill, and the float32 twin would then have another bias.
        bias = lambda mask: jnp.where(mask, ramp(), zero) if self.draw.half else ramp()
        return dict(
            where=lambda s, m: jnp.where(m, s, fill),
            inverted=lambda s, m: jnp.where(~m, fill, s),
            added=lambda s, m: s + jnp.where(m, zero, fill),
            subtracted=lambda s, m: s - jnp.where(m, zero, -fill),
            one_minus=lambda s, m: (1 - floats(m)) * fill + s,
            integers=lambda s, m: s + fill * (1 - floats(jnp.minimum(2 * m.astype("int32"), 1))),
            not_a_mask=lambda s, m: (
                s
                + fill * (1 - floats(jnp.abs(2 * m.astype("int32") - 1) - (~m).astype("int32") * 2))
            ),
            summed=lambda s, m: s + (jnp.where(m, 0.0, fill) + bias(m)),
            mild=lambda s, m: jnp.where(m, s, dtype.type(-3)),
        )

    def edits(self):
        draw, in_blocks = self.draw, self.route == "blocks"
        plain = dict(
            # Under jit, any other factor after a mask gives plain float32 NaN in a lost row: XLA
            # rounds the product once where it takes the maximum, and not where it subtracts it.
            scale=lambda s, *_: s * 2,
            divide=lambda s, *_: s / 4,
            odd_scale=lambda s, *_: s * 0.75,
            shift=lambda s, *_: s + 1.5,
            bias=lambda s, bias, _: s + bias,
            cap=lambda s, *_: 4 * jnp.tanh(s / 4),
            negate=lambda s, *_: -s,
            clip=lambda s, *_: jnp.maximum(s, -2.0),
            gate=lambda s, *_: jnp.where(s > 0, s, s * jax.nn.sigmoid(s)),
        )
        usual = [*[None] * 8, "scale", "divide", "shift"]
        first = draw(
            "before",
            *usual * (1 if in_blocks else 3),
            "odd_scale",
            "bias",
            "cap",
            "negate",
            "clip",
            "gate",
        )
        bands = [draw("band", *BANDS)] * draw("has a band", 1, 1, in_blocks)
        padding = [draw("padding", *PADDINGS)] * draw("has padding", 0, 1, 1)
        groups = draw(
            "masks", [bands + padding], [bands + padding], [bands, padding], [padding, bands]
        )
        last = draw("after", *usual * 4, *["bias"] * (6 if in_blocks else 2), "cap", "clip")
        found = [
            plain.get(first),
            *(self.hiding(kinds) for kinds in groups if kinds),
            plain.get(last),
        ]
        return [edit for edit in found if edit]

    def weights(self):
        draw = self.draw

        def spelled_out(s):
            powers = jnp.exp(s - jax.lax.stop_gradient(s.max(-1, keepdims=True)))
            return powers / powers.sum(-1, keepdims=True)

        softmax = dict(jax=jax.nn.softmax, own=spelled_out)[draw("softmax", "jax", "jax", "own")]
        by_head = lambda w, x: jnp.einsum("bhts,h->bhts", w, x)
        key, half = jax.random.key(0), np.float32(0.5)
        drawn = lambda w: jax.random.bernoulli(key, half, w.shape[1:]).astype(w.dtype)
        after = dict(
            ones=lambda w, data: by_head(w, jnp.ones(self.heads, w.dtype)),
            head_mask=lambda w, data: by_head(w, jnp.arange(self.heads, dtype=w.dtype) + 1),
            dropout=lambda w, data: jnp.where(data["kept"], w / 0.8, 0),
            multiplied=lambda w, data: w * (data["kept"][:, :1].astype(w.dtype) / 0.8),
            drawn=lambda w, data: w * drawn(w)[None] * 2,
            shifted=lambda w, data: w + 0.01,
        )
        rare = ["head_mask", "dropout", "drawn", "drawn", "multiplied", "shifted"]
        name = draw(
            "weights", *[None] * (5 if self.route == "blocks" else 60), "ones", "ones", *rare
        )
        edit = after.get(name, lambda w, data: w)
        if draw.in_half("weights are rounded", "last", "first") == "first":
            return lambda s, data, v: edit(softmax(s).astype(v.dtype), data)
        return lambda s, data, v: edit(softmax(s), data).astype(v.dtype)

    def products(self):
        """The scores from `[batch, length, heads, features]`, and the result from the weights."""
        heads, groups = self.key_heads, self.groups
        repeat = self.draw("repeat", jnp.repeat, lambda x, n, axis: jnp.tile(x, (1, 1, n, 1)))
        wide = lambda x: repeat(x, groups, 2) if groups > 1 else x
        turn = lambda x: wide(x).swapaxes(1, 2)
        flat = lambda x: x.reshape(-1, *x.shape[2:])
        unflat = lambda x: x.reshape(-1, self.heads, *x.shape[1:])
        split = lambda x, axis: x.reshape(*x.shape[:axis], heads, groups, *x.shape[axis + 1 :])
        return {
            "einsum": (
                lambda q, k: jnp.einsum("bthd,bshd->bhts", q, wide(k)),
                lambda w, v: jnp.einsum("bhts,bshd->bthd", w, wide(v)),
            ),
            "matmul": (lambda q, k: q.swapaxes(1, 2) @ turn(k).mT, lambda w, v: w @ turn(v)),
            "keys_first": (
                lambda q, k: (turn(k) @ q.transpose(0, 2, 3, 1)).mT,
                lambda w, v: turn(v).mT @ w.mT,
            ),
            "merged": (
                lambda q, k: unflat(flat(q.swapaxes(1, 2)) @ flat(turn(k)).mT),
                lambda w, v: unflat(flat(w) @ flat(turn(v))),
            ),
            "grouped": (
                lambda q, k: jnp.einsum("bthgd,bshd->bhgts", split(q, 2), k).reshape(
                    len(q), self.heads, self.rows, self.keys
                ),
                lambda w, v: jnp.einsum("bhgts,bshd->bthgd", split(w, 1), v),
            ),
        }[self.draw("layout", "einsum", "einsum", "matmul", "keys_first", "merged", "grouped")]


def program(route, draw):
    """`route` is "kernel" or "blocks"."""
    parts = _Attention(draw, route)
    (scores_of, result_of), edits, weights_of = parts.products(), parts.edits(), parts.weights()
    widened = draw.in_half("widened", None, "operands", "scores", "after the edits")
    widen = lambda x, where: x.astype("float32") if widened == where else x
    edited = lambda s, bias, data: functools.reduce(lambda s, e: e(s, bias, data), edits, s)
    if draw("split over calls", *[False] * 7, True):
        edited, weights_of = jax.jit(edited), jax.checkpoint(weights_of)

    def attend(floats, data):
        q, k, v, bias = floats
        scores = widen(scores_of(widen(q / 4, "operands"), widen(k, "operands")), "scores")
        scores = widen(edited(scores, bias, data), "after the edits")
        return result_of(weights_of(scores, data, v), v)

    q = draw.normal(parts.batch, parts.rows, parts.heads, 8) * draw("size", 1, 1, 1, 1, 8)
    k, v = (draw.normal(parts.batch, parts.keys, parts.key_heads, 8) for _ in range(2))
    bias = draw.normal(1, parts.heads, parts.rows, parts.keys)
    bias[..., :3] += draw("a mask in the bias", 0, 0, 0, -1e9)
    unseen = ~parts.selected.any((1, 2))
    poison = draw("hidden keys", *[None] * 3, np.nan, 6e4) if unseen.any() else None
    k[unseen] = k[unseen] if poison is None else poison
    attention = "blocks" if route == "blocks" else draw("kernel", "auto", "auto", "xla")
    tile_bytes = draw("tile_bytes", *[None] * 5, 1024) if route == "blocks" else None
    policy = dict(attention=attention, tile_bytes=tile_bytes)
    floats = tuple(map(draw.held, (q, k, v, bias)))
    return Program(
        in_a_call(draw, attend),
        floats,
        parts.data,
        policy,
        (3,),
        parts.is_local,
        poison is not None,
    )
