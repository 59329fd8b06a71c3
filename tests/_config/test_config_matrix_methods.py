"""Other libraries' blocks for Muon and SOAP, bare names, and tuples as YAML leaves them."""

import jax
import optax
import pytest
import yaml

import optax_extras as ox
from optax_extras._config.muon_keys import QUINTIC
from optax_extras._tree.matrices import Matrices
from support import assert_close, random_tree, train

pytestmark = [pytest.mark.cheap, pytest.mark.filterwarnings("error::UserWarning")]


def read(text):
    return ox.get_config(ox.from_config(yaml.safe_load(f"{{{text}}}")))


def spectral(rate, **options):
    return ox.muon(rate, **{"scale": "spectral"} | options)


def timms(rate, **options):
    return ox.muon(
        rate, **{"b1": 0.9, "nesterov": False, "adam_eps": 1e-7, "coefficients": QUINTIC} | options
    )


def timm_lamb(rate, **options):
    return ox.lamb(rate, **{"max_grad_norm": 1.0, "max_ratio": None, "trust_ratio_mask": False} | options)


def deepspeeds(rate, **options):
    return spectral(rate, **{"adam_eps": 1e-10} | options)


READ = {
    "type: Muon, params: {lr: 0.5}": deepspeeds(0.5),
    "type: Muon, params: {}": deepspeeds(0.02, adam_learning_rate=3e-4),
    "type: Muon, params: {lr: 0.5, muon_lr: 2e-2}": deepspeeds(0.02, adam_learning_rate=0.5),
    "type: Muon, params: {lr: 0.5, adam_lr: 0.1, scale: adamw}": deepspeeds(
        0.5, adam_learning_rate=0.1, scale="adamw"
    ),
    "type: Muon, params: {lr: 9, muon_lr: 1, adam_lr: 2, betas: [0.8, 0.7], eps: 0.25,"
    " momentum: 0.5, weight_decay: 3, ns_method: gram, torch_adam: true}": deepspeeds(
        1, b1=0.5, adam_learning_rate=2, adam_b1=0.8, adam_b2=0.7, adam_eps=0.25, weight_decay=3
    ),
    "_target_: torch.optim.Muon": spectral(1e-3, weight_decay=0.1),
    "_target_: torch.optim.Muon, lr: 1, adjust_lr_fn: match_rms_adamw,"
    " ns_coefficients: [3.4445, -4.7750, 2.0315], eps: 0.5": ox.muon(1, weight_decay=0.1, eps=0.5),
    "type: Muon, lr: 1, adjust_lr_fn: null, ns_coefficients: '(1.5, -0.5, 0)', ns_steps: 2": spectral(
        1, coefficients=[(1.5, -0.5, 0)] * 2, ns_steps=2, weight_decay=0.1
    ),
    "_target_: optax.contrib.muon, learning_rate: 1, beta: 0.5, consistent_rms: 0.2, ns_coeffs: dion,"
    " eps: 0.25, mu_dtype: null": ox.muon(
        1,
        0.5,
        coefficients=QUINTIC,
        eps=0.25,
        adam_eps=0.25,
        adam_b2=0.999,
        adam_weight_decay=0,
        adam_nesterov=True,
    ),
    "opt: muon, lr: 1, opt_eps: null, opt_betas: null": timms(1),
    "opt: muon, lr: 1, opt_eps: 0.25, opt_betas: [0.5, 0.6]": timms(
        1, eps=0.25, adam_eps=0.25, adam_b1=0.5, adam_b2=0.6
    ),
    "name: muon, lr: 1, eps: 0.25": ox.muon(1, eps=0.25),
    "name: SOAP, lr: 1, precondition_frequency: 7, max_precond_dim: 512, merge_dims: false, shampoo_beta: -1,"
    " correct_bias: true, data_format: channels_first": ox.soap(1, refresh_every=7, max_dim=512),
    "name: soap, lr: 1, betas: [0.9, 0.99], shampoo_beta: 0.99": ox.soap(1, 0.9, 0.99),
}


@pytest.mark.parametrize("text", READ)
def test_a_block_is_read_as_its_authors_meant(text):
    assert read(text) == ox.get_config(READ[text])


@pytest.mark.parametrize(
    "options", [{}, {"consistent_rms": 0.2, "ns_coeffs": "dion", "adam_learning_rate": 0.01}]
)
def test_optaxs_block_takes_optaxs_steps(options):
    options |= {"learning_rate": 0.1, "weight_decay": 0.5, "nesterov": False}
    params, *gradients = map(random_tree, range(4))
    tx = ox.from_config({"_target_": "optax.contrib.muon"} | options)
    assert_close(
        train(tx, params, gradients)[0], train(optax.contrib.muon(**options), params, gradients)[0], atol=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"nesterov": True}])
def test_optaxs_block_takes_its_nesterov_steps_for_a_bias(options):
    params, *gradients = map(random_tree, range(4))
    ours = ox.from_config({"_target_": "optax.contrib.muon", "learning_rate": 0.1} | options)
    biases = [
        train(tx, params, gradients)[0]["dense"]["bias"] for tx in (ours, optax.contrib.muon(0.1, **options))
    ]
    assert_close(*biases, atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("type: Muon, params: {lr: 1, per_head_muon: true}", "`splits`"),
        ("type: Muon, params: {lr: 1, weight_decay: 1, adam_w_mode: false}", "adds it to the gradient"),
        ("type: Muon, params: {muon_lr: auto}", "'auto'"),
        ("name: muon, lr: 1, betas: [0.9, 0.95]", "`betas`"),
        ("_target_: torch.optim.Muon, adjust_lr_fn: rms_to_rms", "null, original, match_rms_adamw"),
        ("_target_: torch.optim.Muon, ns_coefficients: [1, 2]", "triple"),
        ("_target_: torch.optim.Muon, ns_coefficients: [1, 2, 3], ns_steps: 1e12", "at most 10,000"),
        ("_target_: torch.optim.Muon, ns_coefficients: [1, 2, 3], coefficients: jordan", "Keep one"),
        ("_target_: optax.contrib.muon, lr: 1, consistent_rms: 0.4", "null, 0.2"),
        ("_target_: optax.contrib.muon, lr: 1, adaptive: true", "`adaptive"),
        ("opt: muon, lr: 1, opt_kwargs: {adjust_lr_fn: null}", "one of original, match_rms_adamw"),
        ("name: muon, lr: 1, splits: (4, 1, 1)", "Put the tuple in quotes"),
        ("name: muon, lr: 1, splits: (4)", "`splits`"),
        ("name: muon, lr: 1, splits: '(4, 1'", "`splits`"),
        ("name: muon, lr: 1, stacked: '(0, x)'", "`stacked`"),
        ("name: muon, lr: 1, input_axes: '(((((((((0,)))))))))'", "`input_axes`"),
        ("name: soap, lr: 1, merge_dims: true", "`merge_dims"),
        ("name: soap, lr: 1, shampoo_beta: 0.99", "equal `b2`"),
        ("name: adamw, lr: 1, precondition_frequency: 7", "unknown key"),
    ],
)
def test_what_we_lack_is_refused(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(text)


WEIGHTS = ox.weights_only
BARE = {
    "type: AdamW, lr: 1": ox.adamw(1, weight_decay=0.01),
    "type: AdamW, lr: 1, weight_decay: 0": ox.adamw(1),
    "type: Muon": spectral(1e-3, weight_decay=0.1),
    "type: Muon, lr: 1, scale: adamw, weight_decay: 0": ox.muon(1),
    "type: optax_extras.muon, lr: 1": ox.muon(1),
    "opt: adamw, lr: 1, weight_decay: 1": ox.adamw(1, weight_decay=1, mask=WEIGHTS),
    "opt: adanw, lr: 1, weight_decay: 1": ox.adan(1, weight_decay=1, mask=WEIGHTS, proximal=False),
    "opt: adamw, lr: 1, weight_decay: 1, mask: null": ox.adamw(1, weight_decay=1),
    "opt: adamw, lr: 1, weight_decay: 1, filter_bias_and_bn: false": ox.adamw(1, weight_decay=1),
    "opt: adahessian, lr: 1, opt_eps: null": ox.adahessian(1, eps=1e-8, average_axes=()),
    "opt: lamb, lr: 1": timm_lamb(1),
    "opt: lambc, lr: 1, weight_decay: 1": timm_lamb(
        1, weight_decay=1, mask=WEIGHTS, trust_ratio_mask=WEIGHTS, max_ratio=1
    ),
    "opt: lamb, lr: 1, max_grad_norm: null, max_ratio: 10, always_adapt: true": ox.lamb(1),
    "opt: muon, lr: 1, opt_kwargs: {eps: 0.5}": timms(1, eps=0.5, adam_eps=0.5),
    "opt: muon, lr: 1, opt_eps: 0.5, adam_eps: 2": timms(1, eps=0.5, adam_eps=2),
    "opt: muon, lr: 1, ns_steps: 3": timms(1, ns_steps=3, coefficients=QUINTIC[:3]),
    "opt: muon, lr: 1, ns_steps: 6": timms(1, ns_steps=6, coefficients=[*QUINTIC, QUINTIC[4]]),
    "opt: muon, lr: 1, b1: 0.95, nesterov: true, adam_eps: 1e-8, coefficients: jordan": ox.muon(
        1, adam_nesterov=True
    ),
    "opt: muon, lr: 1, opt_kwargs: {nesterov: true}, adam_nesterov: false": timms(1, nesterov=True),
    "type: AdamW, params: {}": ox.adamw(1e-3),
    "type: AdamW, params: {lr: 1, weight_decay: 1, adam_w_mode: false}": ox.adamw(1, weight_decay=1),
    "type: Lamb, params: {lr: 1}": ox.lamb(1, eps=1e-8, min_ratio=0.01),
    "type: Lamb, params: {lr: 1, min_coeff: 0, eps: 1e-6}": ox.lamb(1),
}


@pytest.mark.parametrize("text", BARE)
def test_a_bare_name_means_what_it_does_in_the_blocks_library(text):
    config = read(text)
    assert config == ox.get_config(BARE[text]) == ox.get_config(ox.from_config(config))


ROWS = [(1.5, -0.5, 0), (2, -1, 0)]
TUPLES = {
    "splits: (4, 1, 1)": {"splits": (4, 1, 1)},
    "splits: 4, 1, 1": {"splits": (4, 1, 1)},
    "splits: {by_path: [[qkv, (4, 1, 1)]]}": {"splits": ox.by_path({"qkv": (4, 1, 1)})},
    "splits:\n  a:\n    b: (2,1)": {"splits": {"a": {"b": (2, 1)}}},
    "stacked: (0, 1)": {"stacked": (0, 1)},
    "stacked: ()": {"stacked": ()},
    "stacked:\n  axes: (1,)": {"stacked": (1,)},
    "stacked: [(1,), 1, (0, 2)]": {"stacked": [(1,), 1, (0, 2)]},
    "input_axes: (0,)": {"input_axes": (0,)},
    "input_axes:\n  by_path:\n    a: (0, -1)\n  default: Torch": {
        "input_axes": ox.by_path({"a": (0, -1)}, "torch")
    },
    "shard_axes: ('x', Y)": {"shard_axes": ("x", "Y")},
    "shard_axes:\n  partition_spec: (None, (x, y))": {"shard_axes": jax.P(None, ("x", "y"))},
    "coefficients: (3.4445, -4.7750, 2.0315)": {},
    "coefficients: (1.5, -0.5, 0)": {"coefficients": ROWS[:1] * 5},
    "coefficients: [1.5, -0.5, 0]\nns_steps: 2": {"coefficients": ROWS[:1] * 2, "ns_steps": 2},
    "coefficients: ((1.5, -0.5, 0), (2, -1, 0))": {"coefficients": ROWS},
    "coefficients: [(1.5, -0.5, 0), (2, -1, 0)]": {"coefficients": ROWS},
    "ns_coefficients:\n- (1.5, -0.5, 0)\n- (2, -1, 0)": {"coefficients": ROWS},
    "weight_decay:\n layerwise_decay:\n  lr: 1\n  factor: 1\n  layers: (a/{}, b/{})\n  before: (c, d)": {
        "weight_decay": ox.layerwise_decay(1, 1, layers=("a/{}", "b/{}"), before=("c", "d"))
    },
}


@pytest.mark.parametrize("text", TUPLES)
def test_a_tuple_may_be_typed_as_in_python(text):
    tx = ox.from_config(yaml.safe_load(f"name: muon\nlr: 1\n{text}"))
    assert ox.get_config(tx) == ox.get_config(ox.muon(1, **TUPLES[text]))


def test_other_factories_take_typed_tuples_too():
    parts = [ox.schedule("constant", value=value) for value in (1, 2, 3)]
    rate = {"schedule": "join_schedules", "schedules": [{"name": "constant", "value": n} for n in (1, 2, 3)]}
    inner = {"name": "adahessian", "lr": rate | {"boundaries": "(5, 9)"}, "average_axes": "(0, 1)"}
    tx = ox.from_config({"name": "accumulate", "tx": inner, "steps": 2, "axis_name": "(x, y)"})
    rate = ox.schedule("join_schedules", schedules=parts, boundaries=[5, 9])
    expected = ox.accumulate(ox.adahessian(rate, average_axes=(0, 1)), 2, axis_name=("x", "y"))
    assert ox.get_config(tx) == ox.get_config(expected)


def test_many_proportions_are_read_a_few_times_and_not_once_for_each():
    class Counted(tuple):
        passes = 0

        def __iter__(self):
            self.passes += 1
            return super().__iter__()

    splits = Counted([1] * 300)
    assert Matrices((2, 600), (), (0,), splits).groups == ((300, 2),)
    assert splits.passes < 5
