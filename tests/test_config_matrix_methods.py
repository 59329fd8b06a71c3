"""Other libraries' blocks for Muon and SOAP, and the warning about a bare name's defaults."""

import re
import warnings

import optax
import pytest
import yaml

import optax_extras as ox
from optax_extras._config.muon_keys import QUINTIC
from support import assert_close, random_tree, train

pytestmark = pytest.mark.cheap


def read(text):
    """The config of what a block builds, and the warnings on the way."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        config = ox.get_config(ox.from_config(yaml.safe_load(f"{{{text}}}")))
    assert all(each.filename == __file__ for each in caught) and len(caught) <= 1
    return config, "".join(str(each.message) for each in caught)


def spectral(rate, **options):
    return ox.muon(rate, **{"scale": "spectral"} | options)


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
        1, coefficients=[(1.5, -0.5, 0)] * 2, ns_steps=2
    ),
    "_target_: optax.contrib.muon, learning_rate: 1, beta: 0.5, consistent_rms: 0.2, ns_coeffs: dion,"
    " eps: 0.25, mu_dtype: null": ox.muon(
        1, 0.5, coefficients=QUINTIC, eps=0.25, adam_eps=0.25, adam_b2=0.999, adam_weight_decay=0
    ),
    "opt: muon, lr: 1, opt_eps: null, opt_betas: null": ox.muon(1),
    "opt: muon, lr: 1, opt_eps: 0.25, opt_betas: [0.5, 0.6]": ox.muon(
        1, eps=0.25, adam_eps=0.25, adam_b1=0.5, adam_b2=0.6
    ),
    "name: muon, lr: 1, eps: 0.25": ox.muon(1, eps=0.25),
    "name: SOAP, lr: 1, precondition_frequency: 7, max_precond_dim: 512, merge_dims: false, shampoo_beta: -1,"
    " correct_bias: true, data_format: channels_first": ox.soap(1, refresh_every=7, max_dim=512),
    "name: soap, lr: 1, betas: [0.9, 0.99], shampoo_beta: 0.99": ox.soap(1, 0.9, 0.99),
}


@pytest.mark.parametrize("text", READ)
def test_a_block_is_read_as_its_authors_meant(text):
    assert read(text)[0] == ox.get_config(READ[text])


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
        ("name: soap, lr: 1, merge_dims: true", "`merge_dims"),
        ("name: soap, lr: 1, shampoo_beta: 0.99", "equal `b2`"),
        ("name: adamw, lr: 1, precondition_frequency: 7", "unknown key"),
    ],
)
def test_what_we_lack_is_refused(text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("type: AdamW, lr: 1", ox.adamw(1, weight_decay=0.01)),
        ("type: Muon, lr: 1", spectral(1, weight_decay=0.1)),
        ("opt: adamw, lr: 1, weight_decay: 1", ox.adamw(1, weight_decay=1, mask=ox.weights_only)),
        ("opt: adahessian, lr: 1, opt_eps: null", ox.adahessian(1, eps=1e-8, average_axes=())),
        ("opt: lamb, lr: 1", ox.lamb(1, max_grad_norm=1, max_ratio=None, trust_ratio_mask=False)),
        ("opt: muon, lr: 1", ox.muon(1, 0.9, nesterov=False, adam_eps=1e-7, coefficients=QUINTIC)),
        ("type: AdamW, params: {lr: 1}", ox.adamw(1, max_grad_norm=1)),
        ("type: Lamb, params: {lr: 1}", ox.lamb(1, eps=1e-8, min_ratio=0.01, max_grad_norm=1)),
    ],
)
def test_the_keys_that_a_warning_names_give_the_librarys_defaults(text, expected):
    config, warning = read(text)
    assert config == read(f"name: {config['name']}, lr: 1, weight_decay: {config['weight_decay']}")[0]
    assert read(", ".join([text, *re.findall("`(.*?)`", warning)])) == (ox.get_config(expected), "")


@pytest.mark.parametrize(
    "text",
    [
        "type: AdamW, lr: 1, weight_decay: 0",
        "type: torch.optim.AdamW",
        "opt: adamw, lr: 1, weight_decay: 0",
        "optimizer: {type: AdamW, params: {lr: 1}}, gradient_clipping: 0",
        "type: Muon, params: {lr: 1, scale: spectral}, gradient_clipping: 1",
        "name: muon, lr: 1",
    ],
)
def test_a_block_that_leaves_nothing_open_gets_no_warning(text):
    assert not read(text)[1]


def test_deepspeeds_muon_warns_that_its_steps_have_changed():
    assert "0.1.0" in read("type: Muon, params: {lr: 0.02}, gradient_clipping: 1")[1]
