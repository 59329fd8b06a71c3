"""Optimizer blocks as other libraries write them."""

import inspect

import optax
import pytest
import yaml

import optax_extras as ox
from optax_extras._engine.factories import FACTORIES
from support import assert_close, random_tree, train

pytestmark = pytest.mark.cheap

KERAS = (
    "learning_rate: 0.5, beta_1: 0.9, beta_2: 0.999, epsilon: 1e-7, clipnorm: null, clipvalue: null,"
    " use_ema: false, ema_momentum: 0.99, ema_overwrite_frequency: null"
)
KERAS_2 = f"{KERAS}, global_clipnorm: null, jit_compile: true, is_legacy_optimizer: false, amsgrad: false"
KERAS_3 = f"{KERAS}, loss_scale_factor: null"
COSINE = ox.schedule("cosine_decay", init_value=0.1, decay_steps=9)


def read(text):
    return ox.from_config(yaml.safe_load(f"{{{text}}}"))


def refusal(text):
    with pytest.raises((TypeError, ValueError)) as caught:
        read(text)
    return str(caught.value)


def timm_lamb(**changes):
    return ox.lamb(1e-3, **{"weight_decay": 0.01, "max_grad_norm": 1.0, "max_ratio": None} | changes)


READ = {
    "_target_: torch.optim.AdamW, lr: 2e-4, _partial_: true, _convert_: all, params: '???'": ox.adamw(
        2e-4, weight_decay=0.01
    ),
    "_component_: torch.optim.adamw.AdamW, fused: true, foreach: null": ox.adamw(1e-3, weight_decay=0.01),
    "class_path: torch.optim.Adam, init_args: {lr: 1, amsgrad: false, weight_decay: 0.0}": ox.adamw(1),
    "class_path: torch.optim.Adam, init_args: null": ox.adamw(1e-3),
    "name: torch.optim.Adam, weight_decay: 1, decoupled_weight_decay: true": ox.adamw(1e-3, weight_decay=1),
    "_target_: optax_extras.adan, lr: 1, betas: '(0.9,0.8,0.7)'": ox.adan(1, 0.9, 0.8, 0.7),
    "name: adamw, lr: 1, betas: ' [ 0.5 , 6e-1 ] ', fused: true": ox.adamw(1, 0.5, 0.6),
    "_target_: timm.optim.Adan, caution: false": ox.adan(1e-3),
    "_target_: timm.optim.Lamb": timm_lamb(),
    "_target_: timm.optim.Lamb, trust_clip: true, max_grad_norm: null": timm_lamb(
        max_ratio=1, max_grad_norm=None
    ),
    "_target_: timm.optim.Lamb, weight_decay: 0": timm_lamb(weight_decay=0, trust_ratio_mask=False),
    "_target_: timm.optim.Lamb, weight_decay: 0, always_adapt: true": timm_lamb(weight_decay=0),
    "_target_: timm.optim.Lamb, mask: weights_only": timm_lamb(
        mask=ox.weights_only, trust_ratio_mask=ox.weights_only
    ),
    "optimizer: {type: timm.optim.Lamb}, clip_grad: {max_norm: 0.5}": ox.chain(
        ox.clip_by_global_norm(0.5), timm_lamb()
    ),
    "opt: adan, lr: 1, opt_betas: [.9, .8, .7], opt_eps: null, momentum: 0.9, clip_grad: 5, clip_mode: norm,"
    " layer_decay: null, opt_kwargs: {no_prox: true}": ox.adan(
        1, 0.9, 0.8, 0.7, proximal=False, max_grad_norm=5
    ),
    "opt: lamb, lr: 1, opt_betas: null, opt_kwargs: {}, clip_grad: null, clip_mode: agc": ox.lamb(
        1, max_grad_norm=1, max_ratio=None, trust_ratio_mask=False
    ),
    "opt: muon, lr: 1, momentum: 0.5, ns_coefficients: original": ox.muon(
        1, 0.5, nesterov=False, adam_eps=1e-7
    ),
    "type: AdamW, params: {lr: 1e-3}": ox.adamw(1e-3),
    "type: AdamW, params: {lr: 1, torch_adam: true}": ox.adamw(1, weight_decay=0.01),
    "type: Adam, params: {lr: 1, weight_decay: 3e-7}": ox.adamw(1, weight_decay=3e-7),
    "type: Adam, params: {lr: 1, adam_w_mode: false, torch_adam: true}": ox.adamw(1),
    "type: OptimWrapper, optimizer: {type: AdamW, lr: 1}, clip_grad: {max_norm: 35, norm_type: 2},"
    " accumulative_counts: 4, paramwise_cfg: {custom_keys: {a: {lr_mult: 1.0}}}": ox.accumulate(
        ox.adamw(1, weight_decay=0.01, max_grad_norm=35), 4
    ),
    "optimizer: {type: Adam, lr: 1}, clip_grad: null, accumulative_counts: 1": ox.adamw(1),
    "_target_: keras.optimizers.AdamW": ox.adamw(1e-3, eps=1e-7, weight_decay=0.004),
    f"name: Adam, weight_decay: 0.1, {KERAS_2}": ox.adamw(0.5, eps=1e-7, weight_decay=0.1),
    f"name: adam_w_1, weight_decay: 0.1, global_clipnorm: 2, gradient_accumulation_steps: 3, {KERAS_3}": (
        ox.accumulate(ox.adamw(0.5, eps=1e-7, weight_decay=0.1, max_grad_norm=2), 3)
    ),
    f"name: lamb, weight_decay: null, {KERAS_3}": ox.lamb(0.5, eps=1e-7, max_ratio=None),
    "name: Adam, learning_rate: 1, decay: 0.0, epsilon: 1e-7, amsgrad: false": ox.adamw(1, eps=1e-7),
    "module: keras.optimizers, class_name: Adam, registered_name: null, config: {name: mine, learning_rate:"
    " {class_name: CosineDecay, config: {initial_learning_rate: 0.1, decay_steps: 9, warmup_steps: 0}}}": (
        ox.adamw(COSINE, eps=1e-7)
    ),
    "_target_: optax.chain, _args_: [{_target_: optax.clip_by_global_norm, max_norm: 1}, {_target_:"
    " optax.adam, learning_rate: {_target_: optax.cosine_decay_schedule, init_value: .1, decay_steps: 9}}]": (
        ox.chain(ox.clip_by_global_norm(1), ox.adamw(COSINE))
    ),
    "name: adan, lr: {_target_: optax_extras.schedule, name: cosine_decay, init_value: .1, decay_steps: 9}": (
        ox.adan(COSINE)
    ),
}


@pytest.mark.parametrize("text", READ)
def test_a_block_is_read_as_its_authors_meant(text):
    assert ox.get_config(read(text)) == ox.get_config(READ[text])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("_target_: torch.optim.AdamW, amsgrad: true", "`amsgrad: True`"),
        ("_target_: torch.optim.AdamW, maximize: 'True'", "`maximize"),
        ("_target_: torch.optim.AdamW, params: [{lr: 1}]", "`params`"),
        ("_target_: torch.optim.AdamW, _args_: [1]", "'_args_'"),
        ("_target_: torch.optim.Adam, weight_decay: 1e-4", "adds it to the gradient"),
        ("type: torch.optim.Adam, params: {weight_decay: 1e-4}", "adds it to the gradient"),
        ("type: Adam, lr: 1, weight_decay: 1e-4", "some libraries' Adam"),
        ("type: Adam, params: {lr: 1, weight_decay: 1, adam_w_mode: false}", "adds it to the gradient"),
        ("_target_: optax.adamw, learning_rate: 1, nesterov: true", "`nesterov: True`"),
        ("_target_: optax.adamw, _partial_: true", "`learning_rate` is missing"),
        ("_target_: optax.adan, learning_rate: 1", "other steps"),
        ("_target_: transformers.AdamW, lr: 1", "unknown name"),
        ("_target_: optax.contrib.adamw, lr: 1", "unknown name"),
        ("module: elsewhere, class_name: AdamW, config: {lr: 1}", "unknown name"),
        ("_target_: timm.optim.Lamb, weight_decay: {by_path: {a: 0}}", "`always_adapt`"),
        ("_target_: timm.optim.Lamb, bias_correction: false", "`bias_correction"),
        ("opt: adamw, lr: 1, clip_grad: 1, clip_mode: agc", "`clip_mode"),
        ("opt: adamw, lr: 1, layer_decay: 0.75", "`layerwise_decay`"),
        ("opt: adamw, lr: null", "`learning_rate` is missing"),
        ("name: adamw, lr: 1, momentum: 0.9", "'momentum'"),
        ("name: adan, lr: 1, nesterov: false", "'nesterov'"),
        ("type: AdamW, params: {lr: auto}", "`lr` is 'auto'"),
        ("type: AdamW, lr: 2, params: {lr: 1}", "twice"),
        ("type: AmpOptimWrapper, optimizer: {type: AdamW, lr: 1}", "with_dynamic_loss_scale"),
        ("optimizer: {type: AdamW, lr: 1}, clip_grad: {max_norm: 1, norm_type: 1}", "norm_type"),
        ("optimizer: {type: AdamW, lr: 1}, clip_grad: {type: value, clip_value: 1}", "clip_value"),
        ("optimizer: {type: AdamW, lr: 1}, paramwise_cfg: {custom_keys: {a: {lr_mult: 0.1}}}", "`by_path`"),
        ("optimizer: {type: AdamW, lr: 1}, paramwise_cfg: {norm_decay_mult: 0}", "`by_path`"),
        ("optimizer: {type: AdamW, lr: 1}, weight_decay: 1", "'weight_decay'"),
        ("name: adamw, lr: 1, clipnorm: 1.0", "each variable"),
        (f"name: lamb, weight_decay: 0.1, {KERAS_3}", "outside the trust ratio"),
        ("name: AdamW, learning_rate: 1, decay: 0.0, weight_decay: 1e-4", "Addons"),
        ("name: Adam, learning_rate: 1, decay: 1e-6", "as a schedule"),
        (
            "class_name: Adam, config: {gradient_accumulation_steps: 2, lr: {schedule: constant, value: 1}}",
            "counts calls",
        ),
    ],
)
def test_what_we_would_do_otherwise_is_refused(text, message):
    error = refusal(text)
    assert message in error and "\n" not in error


@pytest.mark.parametrize("name", ["adam", "adamw", "lamb"])
def test_optax_defaults_are_those_of_its_signatures_and_steps(name):
    theirs, tx = getattr(optax, name), read(f"_target_: optax.{name}, learning_rate: 0.1")
    defaults = {key: each.default for key, each in inspect.signature(theirs).parameters.items()}
    defaults["learning_rate"] = 0.1
    assert ox.get_config(ox.from_config({"_target_": f"optax.{name}"} | defaults)) == ox.get_config(tx)
    # Weights large enough that a small decay, or a cap on the ratio, would show.
    params, gradients = optax.tree.scale(100, random_tree(0)), [random_tree(seed) for seed in (1, 2, 3)]
    assert_close(train(tx, params, gradients)[0], train(theirs(0.1), params, gradients)[0], 3e-6, 1e-4)


def test_one_error_lists_every_problem():
    error = refusal(
        "name: accumulate, steps: 0, tx: {name: chain, transformations: ["
        " {name: adamw, amsgrad: true, b1: 2, eps: -1, colour: 1, shape: 2, mask: {by_path: 3}},"
        " {name: lamb, betas: auto, lr: {schedule: linear, init_value: x, end_value: -1, begin: 3}},"
        " {name: adan, lr: {layerwise_decay: {lr: -1, factor: 2}}}, {name: rmsprop}]}"
    )
    expected = (
        "`steps`|`amsgrad|`b1`|`eps`|'colour'|'shape'|'by_path'|`learning_rate` is missing|`betas` is 'auto'"
        "|`init_value`|`end_value`|'begin'|`transition_steps` is missing|`factor`|`layers` is missing"
        "|`tx`: `transformations[3]`: unknown name 'rmsprop'"
    )
    assert [part for part in expected.split("|") if part not in error] == []


@pytest.mark.parametrize(
    "key", ["clip_norm", "bias_decay", "weight_decay_end", "max_grad_value", "beta3", "min_lr", "max_norm"]
)
def test_no_hint_leads_to_a_key_that_means_something_else(key):
    assert "Did you mean" not in refusal(f"name: adamw, lr: 1, {key}: 0.5")


@pytest.mark.parametrize("name", ["nadamw", "radam", "adamp", "adamax", "lars", "torch.optim.NAdam"])
def test_no_hint_leads_to_another_optimizer(name):
    assert "Did you mean" not in refusal(f"name: {name}, lr: 1")


def test_kerass_muon_does_not_pass_for_ours():
    assert "Keras's" in refusal("class_name: Muon, config: {learning_rate: 1}")


def test_a_users_own_names_win(monkeypatch):
    class Mine(ox.Rule):
        type: str = "a"
        opt: str = "b"
        momentum: float = 0.0
        params: int = 1
        fused: bool = False
        clip_grad: float = 0.0

        def step(self, t, g):
            return g

    monkeypatch.setitem(FACTORIES, "adam", None)
    monkeypatch.setattr("optax_extras._rules.registration.REGISTERED", {"adam"})
    mine = ox.register("adam", Mine)
    own = "lr: 1, weight_decay: 1, momentum: 0.5, params: 0, fused: true, clip_grad: 2"
    for text, words in (("name: Adam, type: auto, opt: x", ("auto", "x")), ("type: adam", ("a", "b"))):
        expected = mine(1, *words, 0.5, 0, True, 2, weight_decay=1)
        assert ox.get_config(read(f"{text}, {own}")) == ox.get_config(expected)
    assert ox.get_config(read("_target_: torch.optim.Adam"))["name"] == "adamw"


@pytest.mark.parametrize("name", ["adan", "sparse_adan", "scale_by_adan"])
def test_adan_refuses_the_papers_betas(name):
    rate = {} if name == "scale_by_adan" else {"learning_rate": 1}
    config = {"name": name, "betas": [0.02, 0.08, 0.01]} | rate
    for tx in (getattr(ox, name)(**rate, b1=0.02, b2=0.08, b3=0.01), ox.from_config(config)):
        with pytest.raises(ValueError, match=r"one minus these: \(0.98, 0.92, 0.99\)"):
            tx.init(1.0)
    getattr(ox, name)(**rate, b1=0.0, b2=0.08, b3=0.01).init(1.0)
    getattr(ox, name)(**rate, b1=0.02, b2=0.08, b3=0.99).init(1.0)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("torch.optim.SGD", "optax.sgd"), ("bitsandbytes.optim.PagedAdamW8bit", "with_8bit_state")],
)
def test_a_common_optimizer_that_we_lack_gets_advice(name, advice):
    with pytest.raises(ValueError, match=advice):
        ox.from_config({"_component_": name, "lr": 1e-3})
