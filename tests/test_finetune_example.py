"""examples/finetune_gpt2.py, on a tiny model in a folder and on the published one."""

import itertools
import json
import re
import shutil

import huggingface_hub
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save_file

from examples import finetune_gpt2 as example
from support import assert_identical, finish, random_tree, start_python

pytestmark = [pytest.mark.slow, pytest.mark.optimized]

WORDS = "one two three four five six seven eight".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """A model of one layer, and a text of paragraphs that count upwards."""
    folder, generator = tmp_path_factory.mktemp("model"), np.random.default_rng(0)
    config = {"n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 16, "vocab_size": 8}
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "gpt2", "layer_norm_epsilon": 1e-5})
    )
    layers = {
        "attn.c_attn": (32, 96),
        "attn.c_proj": (32, 32),
        "mlp.c_fc": (32, 128),
        "mlp.c_proj": (128, 32),
    }
    layers = {f"h.0.{name}": shape for name, shape in (layers | {"ln_1": (32,), "ln_2": (32,)}).items()}
    layers |= {"ln_f": (32,), "wte": (8, 32), "wpe": (16, 32)}
    shapes = {f"{k}.weight": s for k, s in layers.items()} | {f"{k}.bias": s[-1:] for k, s in layers.items()}
    save_file({k: np.asarray(w) / 4 for k, w in random_tree(0, shapes).items()}, folder / "model.safetensors")
    words = {"type": "WordLevel", "vocab": {word: WORDS.index(word) for word in WORDS}, "unk_token": "one"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": words}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    paragraphs = (" ".join((WORDS * 4)[start : start + n]) for start, n in generator.integers(2, 16, (99, 2)))
    (folder / "text.txt").write_bytes("\r\n\r\n".join(paragraphs).encode("utf-8-sig"))
    return [f"--model={folder}", f"--text={folder / 'text.txt'}", "--length=16", "--rate=0.01"]


def losses(output):
    return [float(loss) for loss in re.findall(r"[\d.]+", output.split("Validation loss")[1])]


def test_a_killed_run_resumes_exactly(flags, tmp_path):
    def start(name):
        command = [
            example.__file__,
            *flags,
            "--steps=40",
            "--save-every=3",
            f"--checkpoints={tmp_path / name}",
        ]
        return start_python(*command)

    with start("killed") as process:
        next(line for line in process.stderr if re.search(r" [4-9]/40|[1-3]\d/40", line))
        process.kill()
    (_, whole, _), (status, resumed, errors) = (finish(start(name)) for name in ("whole", "killed"))
    assert status == 0, errors
    assert int(re.search(r"Resuming after step (\d+)", resumed)[1]) < 40 and "Resuming" not in whole
    assert re.search(r"wte/embedding .* yes +0 B", whole)
    before, after, averaged = losses(whole)
    assert losses(resumed) == losses(whole) and max(after, averaged) < before / 2
    with ocp.StandardCheckpointer() as checkpointer:
        assert_identical(
            *(checkpointer.restore(tmp_path / name / "40" / "run") for name in ("whole", "killed"))
        )
    with pytest.raises(SystemExit, match="another steps"):
        example.main([*flags, "--steps=50", f"--checkpoints={tmp_path / 'whole'}"])


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--text={}/missing.txt", "--text.*No such file"),
        ("--text={}/short.txt", "--text.*at least 10"),
        ("--model={}", "--model.*lacks config.json"),
        ("--rate=-1", "--rate"),
        ("--length=17", "at most 16"),
    ],
)
def test_bad_input_is_named(flags, tmp_path, flag, message):
    (tmp_path / "short.txt").write_text("one two")
    with pytest.raises(SystemExit, match=message):
        example.main([*flags, flag.format(tmp_path)])


def changed_copy(flags, folder, file, change):
    shutil.copytree(flags[0].removeprefix("--model="), folder, dirs_exist_ok=True)
    original = (folder / file).read_bytes()
    (folder / file).write_text(
        change if isinstance(change, str) else json.dumps(json.loads(original) | change)
    )
    return str(folder)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("config.json", {"activation_function": "relu"}, "activation_function is 'relu'"),
        ("config.json", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("config.json", {"scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ("config.json", {"n_positions": 8}, "wpe.weight has shape"),
        ("config.json", {"n_layer": 2}, r"h\.1\."),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1\nsize 1", "git lfs pull"),
        ("model.safetensors", "cut short", "header"),
    ],
)
def test_another_model_is_refused(flags, tmp_path, file, change, message):
    with pytest.raises(SystemExit, match=f"--model.*{message}"):
        example.main([*flags, f"--model={changed_copy(flags, tmp_path, file, change)}"])


def test_a_tokenizers_padding_and_truncation_leave_the_text_alone(flags, tmp_path):
    padding = {
        "strategy": {"Fixed": 9},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "one",
    }
    truncation = {"max_length": 3, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    folder = changed_copy(flags, tmp_path, "tokenizer.json", {"padding": padding, "truncation": truncation})
    rows = example.examples_of(
        "\n\n".join(map(" ".join, itertools.permutations(WORDS[1:5]))), example.load(folder, np.float32)[2], 5
    )
    assert {tuple(sorted(row)) for row in np.concatenate(rows)} == {(-1, -1, 1, 2, 3, 4)}


def test_distilgpt2_learns(tmp_path):
    try:
        huggingface_hub.snapshot_download("distilbert/distilgpt2", allow_patterns=example.FILES)
    except OSError as error:
        pytest.skip(f"distilgpt2 could not be downloaded from huggingface.co: {error}")
    flags = ["--steps=3", "--length=16", "--precision=float32"]  # The small formats compile for a minute.
    process = start_python(example.__file__, *flags, f"--checkpoints={tmp_path}")
    status, output, errors = finish(process)
    assert status == 0, errors
    before, after, averaged = losses(output)
    assert (
        max(after, averaged) < before - 0.1 and before < 6
    )  # Weights that were loaded wrongly give over 10.
