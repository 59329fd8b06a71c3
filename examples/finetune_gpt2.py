"""Fine-tunes GPT-2 on a text file, with bfloat16 weights and gradient sums, and 8-bit moments.

pip install ".[finetune]"
python examples/finetune_gpt2.py --text my_notes.txt

It saves as it goes. If it is stopped, the same command goes on as though it had not been.
"""

import argparse
import contextlib
import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer
from tqdm import tqdm

import optax_extras as ox

RATES = {"adamw": 3e-4, "adan": 3e-4, "lamb": 1e-3, "ralars": 1e-2, "muon": 3e-3}
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
PADDING = -1
# The model below has only these settings. The first value of each is also what a config means without it.
SUPPORTED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "tie_word_embeddings": (True,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def optimizer(options: argparse.Namespace) -> optax.GradientTransformation:
    warmup = {"init_value": options.rate / 10, "warmup_steps": options.steps // 10}
    rate = ox.schedule("warmup_cosine_decay", peak_value=options.rate, decay_steps=options.steps, **warmup)
    rate = ox.layerwise_decay(rate, 0.9, layers="h/{}/*")
    tx = getattr(ox, options.optimizer)(rate, weight_decay=0.01, mask=ox.weights_only, max_grad_norm=1.0)
    tx = tx if options.precision == "float32" else ox.with_stochastic_rounding(ox.with_8bit_state(tx))
    tx = ox.with_weight_average(tx, 0.9)
    sums = None if options.precision == "float32" else jnp.bfloat16
    tx = ox.accumulate(tx, options.micro_batches, weighted=True, dtype=sums)
    return ox.freeze(ox.skip_spikes(tx), ox.by_path({"wte/*": True, "wpe/*": True}))


class Block(nnx.Module):
    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        width, self.heads = config["n_embd"], config["n_head"]
        norm = functools.partial(nnx.LayerNorm, width, epsilon=config["layer_norm_epsilon"], rngs=rngs)
        linear, inner = functools.partial(nnx.Linear, rngs=rngs), config.get("n_inner") or 4 * width
        self.ln_1, self.attn = norm(), nnx.Dict(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.ln_2, self.mlp = norm(), nnx.Dict(c_fc=linear(width, inner), c_proj=linear(inner, width))

    def __call__(self, x: jax.Array) -> jax.Array:
        parts = jnp.split(self.attn["c_attn"](self.ln_1(x)), 3, -1)
        query, key, value = (part.reshape(*x.shape[:2], self.heads, -1) for part in parts)
        x += self.attn["c_proj"](
            jax.nn.dot_product_attention(query, key, value, is_causal=True).reshape(x.shape)
        )
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    """Its layers have the names that they have in the published weights."""

    def __init__(self, config: dict[str, Any], rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(config["vocab_size"], config["n_embd"], rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], config["n_embd"], rngs=rngs)
        self.h = nnx.List(Block(config, rngs) for _ in range(config["n_layer"]))
        self.ln_f = nnx.LayerNorm(config["n_embd"], epsilon=config["layer_norm_epsilon"], rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = self.wte.embedding[...]
        x = table[tokens] + self.wpe.embedding[: tokens.shape[1]]
        for block in self.h:
            x = block(x)
        # GPT-2's logits are near -100, where bfloat16 cannot tell them apart.
        return jnp.einsum("btw,vw->btv", self.ln_f(x), table, preferred_element_type=jnp.float32)


def load(name: str, dtype: Any) -> tuple[Any, nnx.State, Tokenizer]:
    """The model's graph, its parameters and its tokenizer, from a folder or from huggingface.co."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    for file in FILES:
        with (folder / file).open("rb") as stream:
            if stream.read(23) == b"version https://git-lfs":
                raise ValueError(f"its {file} is only a Git LFS pointer. Run `git lfs pull` there")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    if config.get("model_type") != "gpt2":
        raise ValueError(f"it is of type {config.get('model_type')!r}, and not 'gpt2'")
    for key, values in SUPPORTED.items():
        if config.get(key, values[0]) not in values:
            raise ValueError(f"its {key} is {config[key]!r}, and only {values[0]!r} is supported")
    graph, shapes = nnx.split(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))))

    def read(keys: Any, wanted: Any) -> jax.Array:
        key = jax.tree_util.keystr(keys[:-1], simple=True, separator=".")
        key = re.sub(r"(kernel|scale|embedding)$", "weight", key)
        with safe_open(folder / "model.safetensors", "numpy") as weights:
            stored = key if key in weights.keys() else f"transformer.{key}"  # noqa: SIM118
            array = weights.get_tensor(stored)
        if array.shape != wanted.shape:
            raise ValueError(f"its {stored} has shape {array.shape}, but its config asks for {wanted.shape}")
        return jnp.asarray(array.astype(dtype))

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None  # If it was saved with these, they would change the text.
    return graph, jax.tree.map_with_path(read, shapes), tokenizer


def text_of(file: Path | None) -> str:
    return file.expanduser().read_text("utf-8-sig") if file else "\n\n".join(topics.values())


def examples_of(text: str, tokenizer: Tokenizer, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Rows for training and for validation. Each is a paragraph or a part of one, with padding after it."""
    paragraphs = dict.fromkeys(paragraph.strip() for paragraph in re.split(r"\n\s*\n", text))
    encoded = (each.ids for each in tokenizer.compile().encode_batch(list(paragraphs)))
    parts = [ids[start : start + length + 1] for ids in encoded for start in range(0, len(ids) - 1, length)]
    if len(parts) < 10:
        raise ValueError(f"it makes {len(parts)} examples, and at least 10 are needed")
    rows = np.array([part + [PADDING] * (length + 1 - len(part)) for part in parts], np.int32)
    rows = np.random.default_rng(0).permutation(rows)
    held_out = min(len(rows) // 10, 64)
    return rows[held_out:], rows[:held_out]


def mean_loss(graph: Any, params: nnx.State, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean over the real tokens, and their number."""
    tokens, real = jnp.maximum(rows, 0), rows[:, 1:] != PADDING
    logits = nnx.merge(graph, params)(tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean(where=real), real.sum()


jitted_loss = jax.jit(mean_loss, static_argnums=0)


def validation_loss(graph: Any, params: nnx.State, rows: np.ndarray, batch: int) -> float:
    results = [
        jitted_loss(graph, params, rows[start : start + batch]) for start in range(0, len(rows), batch)
    ]
    losses, counts = np.transpose(results)
    return float(np.average(losses, weights=counts))


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a folder, or a name on huggingface.co")
    add("--text", type=Path, help="a UTF-8 file; by default, the help pages that ship with Python")
    add("--optimizer", type=str.lower, choices=RATES, default="adamw")
    add("--rate", type=float, help="the top layer's peak learning rate; by default, the optimizer's own")
    add("--precision", type=str.lower, choices=("6byte", "float32"), default="6byte")
    add("--steps", type=positive, default=30)
    add("--micro-batches", type=positive, default=2, help="in a step")
    add("--batch", type=positive, default=4, help="paragraphs in a micro-batch")
    add("--length", type=positive, default=64, help="the most tokens in one example")
    add("--seed", type=positive, default=1, help="for the order of the examples")
    add("--checkpoints", type=Path, default=Path("build/finetune_gpt2"), help="a folder")
    add("--save-every", type=positive, default=10, help="steps")
    return parser


@contextlib.contextmanager
def using(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, ValueError) as error:
        sys.exit(f"Cannot use {what}: {error}")


def resumed(manager: ocp.CheckpointManager, run: Any, settings: dict[str, Any]) -> tuple[int, Any]:
    """The steps that are done, and the parameters and the optimizer's state after them."""
    if (done := manager.latest_step()) is None:
        return 0, run
    saved = manager.restore(done, args=ocp.args.Composite(settings=ocp.args.JsonRestore())).settings
    if changed := [key for key in settings if saved[key] != settings[key]]:
        sys.exit(f"{manager.directory} has a run with another {changed[0]}. Pass other --checkpoints.")
    print(f"Resuming after step {done}.", flush=True)
    return done, manager.restore(done, args=ocp.args.Composite(run=ocp.args.StandardRestore(run))).run


def save(manager: ocp.CheckpointManager, step: int, run: Any, settings: dict[str, Any]) -> None:
    manager.save(
        step, args=ocp.args.Composite(run=ocp.args.StandardSave(run), settings=ocp.args.JsonSave(settings))
    )
    manager.wait_until_finished()  # The next step overwrites these arrays.


def main(arguments: list[str] | None = None) -> dict[str, float]:
    options = command_line().parse_args(arguments)
    options.rate = RATES[options.optimizer] if options.rate is None else options.rate
    dtype = jnp.float32 if options.precision == "float32" else jnp.bfloat16
    with using(f"--rate {options.rate}"):
        tx = optimizer(options)
    with using(f"--text {options.text}"):
        text = text_of(options.text)
    with using(f"--model {options.model}"):
        graph, params, tokenizer = load(options.model, dtype)
    with using(f"--text {options.text}"):
        training, validation = examples_of(text, tokenizer, options.length)
    if options.length > (longest := params["wpe"]["embedding"].shape[0]):
        sys.exit(f"--length must be at most {longest} for this model.")
    print(ox.describe(tx, params), end="\n\n", flush=True)
    losses = {"before": validation_loss(graph, params, validation, options.batch)}

    def train(params: nnx.State, state: Any, rows: jax.Array) -> tuple[nnx.State, Any, jax.Array]:
        (loss, tokens), grads = jax.value_and_grad(mean_loss, 1, has_aux=True)(graph, params, rows)
        updates, state = tx.update(grads, state, params, weight=tokens, value=loss)
        return optax.apply_updates(params, updates), state, loss

    settings = {
        key: value for key, value in vars(options).items() if key not in ("checkpoints", "save_every")
    }
    settings["text"] = hashlib.sha256(text.encode()).hexdigest()
    folder, keep_one = options.checkpoints.expanduser().resolve(), ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder, options=keep_one) as manager:
        done, (params, state) = resumed(manager, (params, tx.init(params)), settings)
        compiled = (
            jax.jit(train, donate_argnums=(0, 1))
            .lower(params, state, training[[0] * options.batch])
            .compile()
        )
        sizes = compiled.memory_analysis()
        gigabytes = (sizes.argument_size_in_bytes + sizes.temp_size_in_bytes) / 1e9
        print(f"A step needs {gigabytes:.2f} GB, with its activations.", flush=True)
        progress = tqdm(range(done + 1, options.steps + 1), initial=done, total=options.steps, unit="step")
        for step in progress:
            draw = np.random.default_rng([options.seed, step])  # By the step, so that resuming is exact.
            for rows in draw.choice(training, (options.micro_batches, options.batch)):
                params, state, loss = compiled(params, state, rows)
            report = ox.diagnostics(state, tx) | {"loss": loss}
            progress.set_postfix(
                {key: report[key].item() for key in ("loss", "learning_rate", "skipped_steps")}
            )
            if step % options.save_every == 0 or step == options.steps:
                save(manager, step, (params, state), settings)

    losses["after"] = validation_loss(graph, params, validation, options.batch)
    average = optax.tree.cast(ox.get_weight_average(state, params), dtype)
    losses["averaged"] = validation_loss(graph, average, validation, options.batch)
    print("Validation loss:", ", ".join(f"{loss:.6f} {when}" for when, loss in losses.items()))
    return losses | {"gigabytes": gigabytes}


if __name__ == "__main__":
    main()
