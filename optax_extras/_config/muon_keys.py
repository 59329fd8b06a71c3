"""The keys with which other libraries configure Muon, and what they mean here."""

from collections.abc import Mapping
from typing import Any

from optax_extras._algorithms.muon.newton_schulz import JORDAN, repeated
from optax_extras._base import checks
from optax_extras._config import text
from optax_extras._config.keys import DECOUPLED, IGNORED, Extra, Key, lacking, unless_null

# From modded-nanogpt. It is timm's default, and optax calls it "dion".
QUINTIC = [
    [4.0848, -6.8946, 2.927],
    [3.9505, -6.3029, 2.6377],
    [3.7418, -5.5913, 2.3037],
    [2.8769, -3.1427, 1.2046],
    [2.8366, -3.0525, 1.2012],
]
_TABLES = {"original": "jordan", "standard": "jordan", "quintic": QUINTIC, "dion": QUINTIC}
# What DeepSpeed's two halves take where a block has no `lr`.
_MATRIX_RATE, _ADAM_RATE = 0.02, 3e-4


def _one_of(meanings: Mapping[Any, Any]) -> Any:
    def read(key: str, value: Any) -> Any:
        for written, meaning in meanings.items():
            if text.is_one_of(value, written):
                return meaning
        allowed = ", ".join("null" if each is None else str(each) for each in meanings)
        raise ValueError(f"`{key}: {checks.brief(value)}` is not supported. It must be one of {allowed}.")

    return read


def _coefficients(key: str, value: Any) -> Any:
    if isinstance(value, str) and "," not in value:
        return _one_of(_TABLES)(key, value)
    return text.listed(value)


_COEFFICIENTS = Key(Extra.ROW_OR_TABLE, _coefficients, ("muon",))
_SCALES = {"original": "spectral", "match_rms_adamw": "adamw"}
MUON_KEYS = {
    "momentum": Key("b1", only=("muon",)),
    "ns_coefficients": _COEFFICIENTS,
    "adjust_lr_fn": Key("scale", _one_of({None: "spectral", **_SCALES}), ("muon",)),
}
DEEPSPEED_KEYS = {
    "eps": Key("adam_eps"),
    "betas": Key("adam_b1"),
    "muon_lr": Key(Extra.MATRIX_RATE, unless_null),
    "adam_lr": Key("adam_learning_rate", unless_null),
    "adam_w_mode": DECOUPLED._replace(only=()),
    "ns_method": Key(None, _one_of({"gram": None, "standard": None})),  # The two compute one function.
    "per_head_muon": lacking("Give the projections into heads their number as `splits`."),
    "torch_adam": IGNORED,
}
TIMM_KEYS = {
    "adjust_lr_fn": Key("scale", _one_of(_SCALES), ("muon",)),  # Its null is no factor at all, which we lack.
    **dict.fromkeys(("opt_betas", "betas"), Key("adam_b1", unless_null, ("muon",))),
}
OPTAX_KEYS = {
    "beta": Key("b1"),
    "eps": Key("eps", also="adam_eps"),
    "ns_coeffs": _COEFFICIENTS,
    "consistent_rms": Key("scale", _one_of({None: "spectral", 0.2: "adamw"})),
    "weight_decay_mask": lacking("Write `mask`, which also holds for the leaves that take AdamW.", (None,)),
    "muon_weight_dimension_numbers": lacking("Write `input_axes` and `stacked`.", (None,)),
    "mu_dtype": lacking("Nest the optimizer in with_bfloat16_state.", (None, "float32")),
    "preconditioning": lacking(off=("frobenius",)),
    "adaptive": lacking(),
    "adam_eps_root": lacking(off=(0,)),
}


def with_two_rates(given: dict[str | Extra, Any]) -> dict[str | Extra, Any]:
    """In DeepSpeed's block, `lr` is the learning rate of whichever half has none of its own."""
    given, shared = dict(given), given.get("learning_rate")
    if (own := given.pop(Extra.MATRIX_RATE, None)) is not None or shared is None:
        given.setdefault("adam_learning_rate", _ADAM_RATE if shared is None else shared)
        given["learning_rate"] = _MATRIX_RATE if own is None else own
    return given


def as_timms(given: dict[str | Extra, Any]) -> dict[str | Extra, Any]:
    """timm's Muon has one `eps`, and cuts its table to `ns_steps` or repeats the last row."""
    given = {"adam_eps": given.get("eps", 1e-7), **given}
    table = given.get(Extra.ROW_OR_TABLE, None if "coefficients" in given else QUINTIC)
    if text.is_list(table) and table and text.is_list(table[-1]):
        steps = _steps(given)
        table = [*table, *repeated(table[-1], steps)][:steps]
    return given if table is None else given | {Extra.ROW_OR_TABLE: table}


def _steps(given: Mapping[str | Extra, Any]) -> int:
    return checks.positive_integer("ns_steps", text.whole(given.get("ns_steps", 5)))


def table_from(value: Any, given: Mapping[str | Extra, Any]) -> Any:
    """One triple serves all the iterations that the block has `given`."""
    if not text.is_list(value) or any(map(text.is_list, value)):
        return value
    row = tuple(map(text.scalar, value))
    return "jordan" if row == JORDAN else repeated(row, _steps(given))
