"""What `trace_layout` reads from plain JAX. The readings are model-labelled."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import optax_extras as ox
from support import cpu_mesh
from support.layouts import readings, shaped

pytestmark = [pytest.mark.cheap, pytest.mark.by_version]

CASES = {}


def case(**leaves):
    """Registers `body(x, **weights)`, whose result goes into a head. Each leaf has a shape and a reading."""

    def register(body):
        CASES[body.__name__] = body, leaves

    return register


@pytest.mark.parametrize("frozen", [False, True], ids=["trained head", "frozen head"])
def test_a_hidden_layer_feeds_a_head(frozen):
    head = np.ones((6, 3), np.float32)
    params = shaped({"head": (8, 6)} | ({} if frozen else {"hidden": (6, 3)}))
    layout = ox.trace_layout(
        lambda p, x: jnp.tanh(x @ p["head"]) @ p.get("hidden", head), params, jnp.ones(8)
    )
    assert readings(layout) == {"head": "1 × (8→6)"} | ({} if frozen else {"hidden": "head 1 × (6→3)"})


ONE, NONE, TABLE = "1 × (8→6)", "no matrix", "table"
LAYERS = (3, 8, 8), "3 × (8→8) on 0"
VECTORS = (3, 8), "no matrix on 0"
FIRST, SECOND = ((4, 8, 6), "4 × (8→6) on 0"), ((4, 6, 8), "4 × (6→8) on 0")
ROUTER = (8, 4), "1 × (8→4)"


def ids(x):
    return x[:, 0].astype(int)


@case(w=((6, 2, 4), ONE))
def cast_transposed_and_reshaped(x, w):
    w = lax.with_sharding_constraint(w, jax.NamedSharding(cpu_mesh(), jax.P()))
    return x @ w.astype(jnp.bfloat16).reshape(6, 8).T


@case(flat=((1, 10, 8), NONE), grid=((3, 3, 8), NONE), w=((8, 6), ONE))
def resized_positions(x, flat, grid, w):
    grids = flat[:, 1:].reshape(3, 3, 8), grid
    return (x + sum(jax.image.resize(each, (2, 2, 8), "bicubic").reshape(4, 8) for each in grids)) @ w


@case(v=((8, 6), ONE), g=((1, 6), NONE))
def weight_norm(x, v, g):
    return x @ (g * v / jnp.linalg.norm(v, axis=0, keepdims=True))


@case(w=((8, 6), ONE))
def spectral_norm_first(x, w):
    v = lax.stop_gradient(x[:1, :6] @ w.T)
    return x @ (w / (v @ w @ (v @ w).T)[0, 0])


@case(w=((8, 6), ONE))
def penalty_first(x, w):
    return jnp.sum((w @ w.T - jnp.eye(8)) ** 2) + jnp.vdot(w, w) + x @ w


@case(w=((8, 6), ONE), noise=((8, 6), ONE))
def masked_and_sampled(x, w, noise):
    samples = w * np.tri(8, 6) + jnp.exp(noise) * jax.random.normal(jax.random.key(0), (5, 8, 6))
    return jnp.einsum("bi,sio->sbo", x, samples).mean(0)


@case(w=((12, 6), "1 × (12→6)"))
def sliced_inputs(x, w):
    return x @ w[:8] + x[:, :4] @ w[8:]


@case(q=((8, 4), "1 × (8→4)"), kv=((8, 8), "2 × (8→4)"), b=((12,), NONE))
def concatenated(x, q, kv, b):
    q, k, v = jnp.split(x @ jnp.concatenate([q, kv], 1) + b, 3, -1)
    return q @ k.T @ v


@case(w=((12, 8), "3 × (8→4)"))
def the_weight_is_cut(x, w):
    q, k, v = (x @ part.T for part in jnp.split(w, 3))
    return q @ k.T @ v


@case(w=((8, 24), "1 × (8→16) + 2 × (8→4)"))
def unequal_parts(x, w):
    y = x @ w
    return y[:, :16].reshape(-1, 4, 4).sum(1) @ y[:, 16:20].T @ y[:, 20:]


@case(w=((8, 24), "3 × (8→8)"))
def parts_by_a_reshape(x, w):
    q, k, v = (x @ w).reshape(-1, 3, 2, 4).transpose(1, 2, 0, 3)
    return (q @ k.mT @ v).transpose(1, 0, 2).reshape(-1, 8)


@case(w=((8, 24), "1 × (8→24)"))
def parts_within_each_head(x, w):
    q, k, v = jnp.split((x @ w).reshape(-1, 2, 12).swapaxes(0, 1), 3, -1)
    return (q @ k.mT @ v)[0]


@case(w=((2, 1, 8, 6), "2 × (8→6)"))
def one_key_head(x, w):
    k, v = jnp.einsum("bd,ckdh->cbkh", x, w)
    return (k * v)[:, 0]


def rotated(x, join):
    a, b = jnp.split(x, 2, -1)
    return join([a * 0.6 - b * 0.8, b * 0.6 + a * 0.8], -1).reshape(x.shape)


@case(w=((8, 12), "3 × (8→4)"), other=((8, 6), ONE))
def rotary_halves(x, w, other):
    q, k, v = jnp.split(x @ w, 3, -1)
    y = x @ other
    y += jnp.concatenate([-y[:, 3:], y[:, :3]], -1)
    return rotated(q, jnp.concatenate) @ rotated(k, jnp.stack).T @ v + y.sum()


@case(w=((8, 12), "3 × (8→4)"))
def a_cache_joins_nothing(x, w):
    q, k, v = jnp.split(x @ w, 3, -1)
    return q @ k.T @ v + jnp.stack([k, v]).sum()


@case(w=((8, 6), ONE))
def overlapping_slices(x, w):
    y = x @ w
    return y[:, 1:] - y[:, :-1]


@case(w=((8, 8), "1 × (8→8)"), out=((8, 8), "1 × (8→8)"))
def a_residual_stream_is_cut(x, w, out):
    x = x @ w
    return functools.reduce(jnp.multiply, jnp.split(x + jnp.tanh(x) @ out, 2, -1))


@case(wi=((8, 24), "4 × (8→6)"), wh=((6, 24), "4 × (6→6)"), h=((6,), NONE))
def recurrent_gates(x, wi, wh, h):
    def cell(carry, x):
        h, c = jnp.split(carry, 2)
        i, f, g, o = jnp.split(x + h @ wh, 4)
        return jnp.concatenate([o * (c := f * c + i * g), c]), h

    return lax.scan(cell, jnp.concatenate([h, h]), x @ wi)[1]


@case(w=((8, 3, 8), "3 × (8→8) on 1"), b=((8, 3), "no matrix on 1"))
def scanned_on_the_second_axis(x, w, b):
    layer = jax.checkpoint(jax.jit(lambda x, layer: (jax.nn.relu(x @ layer[0] + layer[1]), None)))
    return lax.scan(layer, x, (w.swapaxes(0, 1), b.T))[0]


@case(w=LAYERS, b=VECTORS)
def indexed(x, w, b):
    return functools.reduce(lambda x, i: (x * b[i]) @ w[i], range(3), x)


@case(w=LAYERS, b=VECTORS)
def counted(x, w, b):
    x = lax.scan(lambda x, i: (x * b[i], None), x, np.arange(3))[0]
    return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] @ c[2][c[0]], c[2]), (0, x, w))[1]


@case(w=((6, 8, 8), "6 × (8→8) on 0"))
def scanned_twice(x, w):
    inner = functools.partial(lax.scan, lambda x, w: (x @ w, None))
    return lax.scan(inner, x, w.reshape(2, 3, 8, 8))[0]


@case(a=((8, 8), "1 × (8→8)"), b=((8, 8), "1 × (8→8)"))
def stacked_by_the_model(x, a, b):
    return lax.scan(lambda x, w: (x @ w, None), x, jnp.stack([a, b]))[0]


@case(a=((8, 6), ONE), b=((6, 8), ONE))
def branches(x, a, b):
    return lax.cond(x.sum() > 0, lambda: x @ a, lambda: x @ b.T)


@case(w=((8, 6), ONE))
def custom_derivative(x, w):
    product = jax.custom_vjp(jnp.matmul)
    product.defvjp(lambda *operands: (jnp.matmul(*operands), operands), lambda operands, _: operands)
    return product(x, w)


@case(w=((8, 12), "3 × (8→4)"), up=FIRST, b=((4, 6), "no matrix on 0"))
def sharded(x, w, up, b):
    def local(x, w, up, b):
        q, k, v = jnp.split(x @ lax.all_gather(w, "x", axis=1, tiled=True), 3, -1)
        return jnp.concatenate([q * k * v, x @ up[0] + b[0]], -1)

    specs = jax.P("x"), jax.P(None, "x"), jax.P("x"), jax.P("x")
    return jax.shard_map(local, mesh=cpu_mesh(), in_specs=specs, out_specs=jax.P("x"))(x, w, up, b)


@case(router=ROUTER, up=FIRST, down=SECOND, b=((4, 6), "no matrix on 0"), c=((4, 8), "no matrix on 0"))
def experts_by_vmap(x, router, up, down, b, c):
    results = jax.vmap(lambda up, down, b, c: jnp.tanh(x @ up + b) @ down + c)(up, down, b, c)
    return jnp.einsum("ebd,be->bd", results, x @ router)


@case(router=ROUTER, up=FIRST, down=SECOND)
def experts_summed_by_the_product(x, router, up, down):
    return jnp.einsum("beh,ehd->bd", jnp.einsum("bd,edh->beh", x, up) * (x @ router)[..., None], down)


@case(router=ROUTER, up=FIRST)
def experts_of_one_matrix(x, router, up):
    return jnp.einsum("beh,be->bh", jnp.einsum("bd,edh->beh", x, up), x @ router)


@case(router=ROUTER, up=FIRST, down=SECOND)
def experts_weighted_first(x, router, up, down):
    hidden = jnp.einsum("bed,edh->beh", x[:, None] * (x @ router)[..., None], up)
    return jnp.einsum("beh,ehd->bd", hidden, down)


@case(router=ROUTER, up=FIRST)
def experts_in_turn(x, router, up):
    gates = x @ router
    return sum(gates[:, e, None] * (x @ up[e]) for e in range(4))


@case(router=ROUTER, up=FIRST)
def experts_by_a_switch(x, router, up):
    experts = [lambda x, e=e: x @ up[e] for e in range(4)]
    return jax.vmap(lambda x: lax.switch((x @ router).argmax(), experts, x))(x)


@case(router=ROUTER, up=FIRST, down=SECOND)
def dispatched_experts(x, router, up, down):
    gates = (x @ router)[..., None] * jax.nn.one_hot(ids(x), 2)[:, None]
    hidden = jnp.einsum("ecd,edh->ech", jnp.einsum("bec,bd->ecd", gates, x), up)
    return jnp.einsum("bec,ecd->bd", gates, jnp.einsum("ech,ehd->ecd", hidden, down))


@case(up=((4, 8, 12), "8 × (8→6) on 0"), down=SECOND)
def ragged_experts(x, up, down):
    a, b = jnp.split(lax.ragged_dot(x[ids(x)], up, ids(x)), 2, -1)
    return lax.ragged_dot(a * b, down, ids(x))


@case(up=FIRST, down=SECOND)
def gathered_experts(x, up, down):
    hidden = jnp.einsum("bd,bdh->bh", x, up[ids(x)])
    return jnp.einsum("bh,bhd->bd", hidden, jnp.einsum("be,ehd->bhd", jax.nn.one_hot(ids(x), 4), down))


@case(q=((8, 4, 6), "1 × (8→24)"), g=((4, 6), NONE), gate=ROUTER, out=((4, 6, 8), "1 × (24→8)"))
def gated_heads(x, q, g, gate, out):
    heads = jnp.einsum("bhk,hk->bhk", jnp.einsum("bd,dhk->bhk", x, q), g)[None]
    mixed = jax.nn.dot_product_attention(heads, heads, heads)[0]
    return jnp.einsum("bhk,hkd->bd", mixed * (x @ gate)[..., None], out)


@case(scores=ROUTER, v=((8, 4, 6), "1 × (8→24)"), out=((4, 6, 8), "1 × (24→8)"))
def attention_by_a_sum(x, scores, v, out):
    mixed = ((x @ scores)[..., None] * jnp.einsum("bd,dhk->bhk", x, v)).sum(0)
    return jnp.einsum("hk,hkd->d", mixed, out)


@case(w=((8, 10), "1 × (8→6) + 1 × (8→4)"), up=((6, 4), "1 × (6→4)"))
def latent_attention(x, w, up):
    latent, rotary = jnp.split(x @ w, [6], -1)
    return latent @ up + rotated(rotary, jnp.concatenate)


@case(w=((8, 6), ONE))
def pruned(x, w):
    return x @ jnp.where(abs(w) > jnp.median(abs(w)) + jnp.sort(w.ravel())[9], w, 0)


@case(w=((8, 6), ONE), inner=((6, 6), "1 × (6→6)"))
def tied_to_its_transpose(x, w, inner):
    return x @ w @ inner @ w.T


@case(prompt=((2, 8), NONE))
def a_prompt_for_a_frozen_layer(x, prompt):
    return jnp.concatenate([jnp.broadcast_to(prompt, (4, 2, 8)), x[:, None]], 1) @ np.ones((8, 6), np.float32)


@case(w=((8, 6), ONE), places=((9, 6), TABLE))
def noise_beside_a_one_hot_and_a_single_place(x, w, places):
    noise = jax.random.normal(jax.random.key(0), (4, 5))
    return jnp.concatenate([noise, jax.nn.one_hot(ids(x), 3)], 1) @ w + places[jnp.arange(1)]


@case(w=((8, 6), ONE), a=((8, 2), "1 × (8→2)"), b=((2, 6), "1 × (2→6)"))
def lora_apart(x, w, a, b):
    return x @ w + x @ a @ b


@case(w=((6, 8), ONE), a=((2, 8), "1 × (8→2)"), b=((6, 2), "1 × (2→6)"))
def lora_merged(x, w, a, b):
    return x @ (w + 0.5 * b @ a).T


@case(a=((3, 8, 2), "3 × (8→2) on 0"), b=((3, 2, 8), "3 × (2→8) on 0"))
def lora_merged_into_frozen_layers(x, a, b):
    return lax.scan(lambda x, w: (x @ w, None), x, np.ones((3, 8, 8), np.float32) + a @ b)[0]


@case(queries=((5, 8), NONE), w=((8, 16), "1 × (8→16)"))
def learned_queries(x, queries, w):
    return jnp.einsum("qhd,bhd->bqh", (queries @ w).reshape(5, 2, 8), jnp.stack([x, x], 1)).sum(1)


@case(queries=((5, 8), NONE), w=((8, 6), ONE))
def learned_queries_for_each_example(x, queries, w):
    return (jnp.broadcast_to(queries, (len(x), 5, 8)) @ w).sum(1)


@case(
    table=((9, 8), TABLE), places=((7, 8), TABLE), added=((5, 8), NONE), token=((1, 8), NONE), w=((8, 6), ONE)
)
def embeddings(x, table, places, added, token, w):
    x = jnp.concatenate([token, table[ids(x)]]) + places[jnp.arange(5)]
    return (x + jnp.concatenate([added[:1], added[1:]])) @ w


@case(table=((9, 6), TABLE), counts=((8, 6), ONE), each=((3, 9, 6), "table on 0"))
def one_hots_but_not_integers(x, table, counts, each):
    looked_up = lax.map(lambda table: jax.vmap(lambda i: table[i])(ids(x)), each).sum(0)
    return jnp.where(ids(x)[:, None] == jnp.arange(9), 1.0, 0.0) @ table + x.astype(int) @ counts + looked_up


@case(w=((8, 6), ONE))
def a_mask_is_no_one_hot(x, w):
    return (x * (ids(x) == 0)[:, None]) @ w


def convolved(x, w, numbers=("NWC", "WIO", "NWC"), groups=1):
    return lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=numbers, feature_group_count=groups)


@case(a=((3, 8, 6), "1 × (24→6)"), each=((4, 1, 6), NONE), b=((4, 3, 5), "1 × (15→4)"))
def convolutions(x, a, each, b):
    return convolved(convolved(convolved(x[None], a), each, groups=6), b, ("NWC", "OIW", "NWC"), 2)[0]


@case(a=((2, 3, 8, 6), "2 × (24→6) on 0"), b=((2, 3, 6, 4), "2 × (18→4) on 0"))
def an_ensemble_of_convolutions(x, a, b):
    return jax.vmap(lambda a, b: convolved(convolved(x[None], a), b))(a, b).sum((0, 1))


@case(w=((3, 8, 6), "1 × (24→6)"), style=((8, 8), "1 × (8→8)"))
def a_modulated_convolution(x, w, style):
    return jax.vmap(lambda s: convolved(x[None], w * s[:, None]))(x @ style).sum((1, 2))


@case(one=((8, 1), NONE), other=((1, 6), NONE), rates=((8, 4), NONE))
def no_matrices(x, one, other, rates):
    states = jnp.exp(jnp.einsum("bd,dn->bdn", x, -jnp.exp(rates)))
    return jnp.einsum("bdn,bn->bd", states, x[:, :4]) @ one @ other


@case(
    unused=((8, 6), "unknown"), hidden=((8, 8), "unknown"), w=((8, 8), "1 × (8→8)"), flat=((16, 6), "unknown")
)
def what_cannot_be_known(x, unused, hidden, w, flat):
    unused.astype(jnp.float16)
    x = jax.pure_callback(np.matmul, x, x @ w, hidden)
    return jnp.einsum("bei,eio->beo", jnp.stack([x, x], 1), flat.reshape(2, 8, 6)).sum(1)


@pytest.mark.parametrize("name", CASES)
def test_a_case(name):
    body, leaves = CASES[name]
    params, x = shaped({key: shape for key, (shape, _) in leaves.items()}), shaped((4, 8))
    width = jax.eval_shape(lambda params, x: body(x, **params), params, x).shape[-1]
    layout = ox.trace_layout(lambda p, x: body(x, **p[0]) @ p[1], [params, shaped((width, 2))], x)
    expected = {f"0/{key}": reading for key, (_, reading) in leaves.items()}
    assert readings(layout) == expected | {"1": f"head 1 × ({width}→2)"}


def mlp(params, x):
    return jnp.tanh(jnp.tanh(x @ params["a"]) @ params["b"]) @ params["c"]


def derivative(function):
    return jax.grad(lambda x: function(x).sum())


MLP = shaped({"a": (3, 8), "b": (8, 8), "c": (8, 2)})
LOSSES = {
    "labels by a product": lambda p, x: jnp.einsum("bc,bc", mlp(p, x), x[:, :2]) + (x.T @ mlp(p, x)).sum(),
    "a graph": lambda p, x: np.ones((5, 5), np.float32) @ mlp(p, x),
    "contrastive": lambda p, x: mlp(p, x) @ mlp(p, -x).T,
    "its own derivatives": lambda p, x: jax.vmap(jax.hessian(lambda x: jnp.sin(mlp(p, x)).sum()))(x),
    "its gradient": jax.jit(jax.grad(lambda p, x: jnp.sin(mlp(p, x)).sum())),
    "a third derivative": lambda p, x: derivative(
        derivative(derivative(lambda x: jnp.sin(mlp(p, x @ np.eye(3)))))
    )(x),
    "a spectral penalty": lambda p, x: (
        mlp(p, x).sum() + p["c"] @ (p["c"].T @ (p["c"] @ (p["c"].T @ jnp.ones(8))))
    ),
    "an inner step": lambda p, x: mlp(
        jax.tree.map(jnp.subtract, p, jax.grad(lambda p: jnp.sin(mlp(p, x)).sum())(p)), x
    ),
    "in chunks": lambda p, x: lax.scan(lambda total, x: (total + mlp(p, x).sum(), None), 0.0, x),
    "pmap": lambda p, x: jax.pmap(mlp, in_axes=(None, 0))(p, x[:4]),
}


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_no_loss_makes_the_head_a_matrix(loss):
    expected = {"a": "1 × (3→8)", "b": "1 × (8→8)", "c": "head 1 × (8→2)"}
    assert readings(ox.trace_layout(loss, MLP, shaped((5, 3)))) == expected


def test_a_tied_table_is_a_table_and_the_layer_before_it_a_matrix():
    params = shaped({"table": (9, 8), "w": (8, 8)})
    layout = ox.trace_layout(lambda p, i: p["table"][i] @ p["w"] @ p["table"].T, params, np.array(3))
    assert readings(layout) == {"table": TABLE, "w": "1 × (8→8)"}


def test_the_last_matrix_of_a_scan_feeds_the_next_layer():
    layout = ox.trace_layout(
        lambda w: lax.scan(lambda x, w: (x @ w, None), np.ones(8), w)[0], shaped((3, 8, 8))
    )
    assert readings(layout) == {"<root>": LAYERS[1]}


def test_inside_jit_a_frozen_weight_may_be_a_tracer():
    found = []
    jax.jit(lambda w: found.append(ox.trace_layout(lambda p, x: mlp(p, x) @ w, MLP, shaped((3,)))))(
        jnp.ones((2, 2))
    )
    assert readings(found[0]) == {"a": "1 × (3→8)", "b": "1 × (8→8)", "c": "1 × (8→2)"}


def test_flags_stay_flags_and_nothing_is_computed():
    def forward(params, x, mode, *, train):
        assert (mode, train) == ("fast", True) and not isinstance(x, np.ndarray)
        return {"logits": x @ params, "mode": mode}

    layout = ox.trace_layout(forward, shaped((10**6, 10**6)), np.ones(10**6), "fast", train=True)
    assert readings(layout) == {"<root>": "head 1 × (1000000→1000000)"}


@pytest.mark.parametrize(
    "loss",
    [lambda p, x: float(mlp(p, x).sum()), lambda p, x: np.sum(np.asarray(x)), lambda p, x: lax.psum(x, "i")],
)
def test_what_cannot_be_traced_says_what_to_pass(loss):
    with pytest.raises(TypeError, match=r"trace_layout: `fn` cannot be traced.*`input_axes`.*\"names\""):
        ox.trace_layout(loss, MLP, jnp.ones(3))
    with pytest.raises(TypeError, match="`fn` must be a function"):
        ox.trace_layout(MLP, loss)
