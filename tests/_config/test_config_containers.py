"""Configs in other libraries' containers, and the limits on their size."""

import copy
import dataclasses
import pickle

import pytest
import yaml
from hydra.utils import instantiate
from ml_collections import ConfigDict, FrozenConfigDict
from omegaconf import OmegaConf

import optax_extras as ox

pytestmark = pytest.mark.cheap

CONTAINERS = [ConfigDict, FrozenConfigDict, OmegaConf.create]
INNER = {
    "name": "adamw",
    "lr": {"schedule": "cosine_decay", "init_value": 0.1, "decay_steps": 9},
    "betas": [0.5, 0.6],
    "mask": {"by_path": {"*/scale": False, "*/bias": False, "*/kernel": True}, "default": True},
}
OPTIONS = {
    "schedule": {"learning_rate": ox.schedule("constant", value=0.5)},
    "by_path": {"learning_rate": ox.by_path({"a": ox.schedule("constant", value=1)}, 0.5)},
    "layerwise_decay": {"learning_rate": ox.layerwise_decay(0.5, 0.9, layers="h/{}", before="a")},
    "weights_only": {"learning_rate": 1, "mask": ox.weights_only},
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_container_can_hold_the_config_or_any_part(container):
    inner = INNER | {"mask": {"by_path": dict(sorted(INNER["mask"]["by_path"].items())), "default": True}}
    expected = ox.get_config(ox.from_config({"name": "skip_nonfinite", "tx": inner}))
    for config in (
        container({"name": "skip_nonfinite", "tx": inner}),
        {"name": "skip_nonfinite", "tx": inner | {"lr": container(inner["lr"])}},
    ):
        assert ox.get_config(ox.from_config(config)) == expected


def test_patterns_whose_order_a_container_lost_are_refused():
    patterns = {"head/*": False, "*": True}
    with pytest.raises(ValueError, match="list of pairs"):
        ox.from_config(ConfigDict(INNER | {"mask": {"by_path": patterns}}))
    tx = ox.from_config(FrozenConfigDict(INNER | {"mask": {"by_path": list(patterns.items())}}))
    assert ox.get_config(tx)["mask"] == {"by_path": [["head/*", False], ["*", True]]}


def test_omegaconf_resolves_its_references_and_its_gaps_are_named():
    whole = OmegaConf.create({"rate": 0.5, "tx": {"name": "adan", "lr": "${rate}", "params": "???"}})
    assert ox.get_config(ox.from_config(whole.tx)) == ox.get_config(ox.adan(0.5))
    with pytest.raises(TypeError, match=r"(?s)`learning_rate`.*Missing.*`eps`.*Interpolation"):
        ox.from_config(OmegaConf.create({"name": "adan", "lr": "???", "eps": "${nowhere}"}))


@pytest.mark.parametrize("convert", ["none", "all"])
@pytest.mark.parametrize("name", OPTIONS)
def test_hydra_passes_our_options_on(name, convert):
    tx = instantiate({"_target_": "optax_extras.adamw", "_convert_": convert}, **OPTIONS[name])
    assert ox.get_config(tx) == ox.get_config(ox.adamw(**OPTIONS[name]))


@pytest.mark.parametrize("name", ["schedule", "by_path", "layerwise_decay"])
def test_options_are_still_immutable_values(name):
    option = OPTIONS[name]["learning_rate"]
    for twin in (copy.deepcopy(option), pickle.loads(pickle.dumps(option))):
        assert twin == option and hash(twin) == hash(option) and repr(twin) == repr(option)
    assert type(option)(**vars(option)) == option
    with pytest.raises(dataclasses.FrozenInstanceError):
        option.default = 1


def aliased(leaf, levels):
    lines = [f"&a{level} [{', '.join([f'*a{level - 1}'] * 10)}]" for level in range(1, levels + 1)]
    return yaml.safe_load(f"[&a0 {leaf}, {', '.join(lines)}]")[-1]


TOO_MUCH = {
    "digits and a letter": ("lr", "1" * 20_000 + "x", "4,000 characters"),
    "fewer digits and a letter": ("learning_rate", "1" * 3_000 + "x", "must be a number"),
    "huge integer": ("lr", 10**400, "309 digits"),
    "unprintable integer": ("eps", -(10**5000), "309 digits"),
    "huge integer as text": ("max_grad_norm", str(10**400), "309 digits"),
    "just above a float": ("eps", 9 * 10**308, "too large"),
    "long text, aliased": ("mask", aliased("x" * 50_000, 5), "4,000 characters"),
    "short text, aliased": ("mask", aliased("x" * 3_000, 5), "characters of text"),
    "set, aliased": ("mask", aliased(f"!!set {{{'x' * 1_000}}}", 5), "characters of text"),
    "many values": ("mask", range(10**12), "1,000,000 values"),
    "long key": ("mask", {"k" * 5_000: True}, "4,000 characters"),
    "long value for another module's check": ("mask", "x" * 4_000, "True or False"),
    "long list": ("b1", [0.5] * 10_000, "real number"),
    "commas": ("mu_dtype", ",,", "floating dtype"),
    "record type": ("mu_dtype", {"names": 1, "formats": 2}, "floating dtype"),
}


@pytest.mark.parametrize("case", TOO_MUCH)
def test_a_refusal_is_short_and_names_the_key(case):
    key, value, message = TOO_MUCH[case]
    rate = {} if key in ("lr", "learning_rate") else {"lr": 1}
    with pytest.raises((TypeError, ValueError), match=f"`{key}.*{message}") as caught:
        ox.from_config({"name": "adamw", key: value} | rate)
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("value", [10**400, 10**5000, "x" * 10**6], ids=["400", "5000", "text"])
def test_a_factory_does_not_echo_a_huge_value(value):
    with pytest.raises((TypeError, ValueError), match="`learning_rate`") as caught:
        ox.adamw(value)
    assert len(str(caught.value)) < 200


def test_repeated_blocks_are_counted(monkeypatch):
    monkeypatch.setattr("optax_extras._config.problems.MAX_BLOCKS", 20)
    config = {"name": "adamw", "lr": 1}
    for _ in range(5):
        config = {"name": "chain", "transformations": [config] * 10}
    with pytest.raises(ValueError, match=r"`transformations.*at most 20 transformations"):
        ox.from_config(config)


@pytest.mark.parametrize("rows", ["jordan", [1.5, -0.5, 0], [[1.5, -0.5, 0]]])
def test_iterations_are_counted(rows):
    block = {"name": "muon", "lr": 1, "NS-steps": "1e4", "coefficients": rows}
    with pytest.raises(ValueError, match="1,000,000 values, and each iteration"):
        ox.from_config({"name": "chain", "transformations": [block] * 200})


def test_the_items_of_a_typed_tuple_are_counted():
    with pytest.raises(ValueError, match="1,000,000 values"):
        ox.from_config({"name": "muon", "lr": 1, "splits": dict.fromkeys(range(600), "1," * 1_900)})


def test_a_flood_of_problems_is_counted():
    many = [{"name": "adamw", "lr": -index} for index in range(1, 301)]
    with pytest.raises(ValueError, match=r"(?s)300 problems.* more\.$") as caught:
        ox.from_config({"name": "chain", "transformations": many})
    assert len(str(caught.value)) < 5_000


def test_the_mask_of_a_very_large_model_is_within_the_limits():
    mask = {f"layer_{i}": {f"expert_{j}": {"kernel": True} for j in range(100)} for i in range(200)}
    assert ox.get_config(ox.from_config({"name": "adamw", "lr": 1, "mask": mask}))["mask"] == {"tree": mask}
