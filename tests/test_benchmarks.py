"""The race on nanoGPT in its short form, and what makes it fair."""

import re

import jax
import numpy as np
import optax
import pytest

from benchmarks import nanogpt, reporting, shakespeare, tuning, widths
from support import assert_close, train

ALPHABET = "".join(map(chr, range(32, 97)))  # As many characters as Shakespeare's text has.


@pytest.mark.slow
def test_in_the_short_form_every_optimizer_learns(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(reporting, "OUTPUT", tmp_path)
    shakespeare.main(["--short"])
    printed = capsys.readouterr().out
    rows = [line.split(" | ") for line in printed.splitlines() if line.startswith("| ")][2:]
    assert [row[0][2:] for row in rows] == list(tuning.OPTIMIZERS)
    losses = [re.search(r"reaches (\S+)", printed)[1], *(row[6].split()[0] for row in rows)]
    validation = shakespeare.SHORT_TEXT[len(shakespeare.SHORT_TEXT) * 9 // 10 :]
    # No model that ignores the context can do better than the characters' entropy.
    shares = np.unique(list(validation), return_counts=True)[1] / len(validation)
    assert max(map(float, losses)) < -shares @ np.log(shares)
    assert (tmp_path / "shakespeare.png").exists()


@pytest.mark.cheap
@pytest.mark.parametrize(("size", "parameters"), [("cpu", 804_096), ("gpu", 10_745_088)])
def test_the_models_have_the_sizes_of_nanogpts(size, parameters):
    problem, key = nanogpt.problem(ALPHABET * 3000, shakespeare.SIZES[size]), jax.random.key(0)
    assert optax.tree.size(jax.eval_shape(problem.init, key)) == parameters


def test_the_model_sees_no_later_character_and_drops_out_only_in_training():
    problem, key = nanogpt.problem(ALPHABET * 30, shakespeare.SHORT._replace(dropout=0.2)), jax.random.key(0)
    params, (tokens, _) = jax.jit(problem.init)(key), problem.batch(key)
    logits = jax.jit(lambda tokens, key=None: problem.loss(params, (tokens, key))[1])
    changed = np.abs(logits(tokens) - logits(tokens.at[:, 5].set(0))).max((0, 2))
    assert not changed[:5].any() and changed[5:].all()
    assert not np.allclose(logits(tokens), logits(tokens, key))


@pytest.mark.slow
def test_optaxs_muon_gets_our_matrices_step_size_and_weight_decay():
    problem = nanogpt.problem(ALPHABET * 30, shakespeare.SHORT)
    params, grads = (jax.jit(problem.init)(jax.random.key(seed)) for seed in (0, 1))
    given = *tuning.schedules(tuning.Setting(0.01, others=2.0), 10), 0.9, problem.layout()
    # With a constant gradient, optax's bias correction changes only the momentum's length.
    pair = tuning.muon(*given, adam_nesterov=True), tuning.OPTIMIZERS["optax.contrib.muon"](*given)
    assert_close(*(train(tx, params, [grads] * 3)[0] for tx in pair), atol=1e-5)


@pytest.mark.cheap
@pytest.mark.parametrize("first", [1, 20, 40])
def test_the_search_finds_the_shortest_run(first):
    found = [shakespeare.shortest(least.__le__, first, 80) for least in range(1, 90)]
    assert found == [min(least, 80) for least in range(1, 90)]


@pytest.mark.cheap
def test_a_curve_holds_the_tuned_rate_and_surrounds_its_best():
    class Bowl:
        def scorer(self):
            return lambda setting: np.log2(setting.rate / 0.002) ** 2

    rates = [0.0005, 0.001, 0.00141, 0.002, 0.00283, 0.004, 0.008, 0.0113, 0.016, 0.032]
    assert list(widths.curve(Bowl(), 0.0113)) == rates


@pytest.mark.cheap
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "char-rnn"),
        (["--text", "missing.txt"], "cannot read"),
        (["--text", "~nobody_here/x"], "cannot read"),
        (["--text", __file__], "characters"),
    ],
)
def test_without_enough_text_it_says_what_it_needs(arguments, message, capsys):
    with pytest.raises(SystemExit):
        shakespeare.main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.cheap
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-32-be"])
def test_a_wide_encoding_is_refused(encoding, tmp_path, capsys):
    (path := tmp_path / "input.txt").write_text(ALPHABET * 200, encoding)
    with pytest.raises(SystemExit):
        shakespeare.main(["--text", str(path)])
    assert "utf-8" in capsys.readouterr().err.lower()
