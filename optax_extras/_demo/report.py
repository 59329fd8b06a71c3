"""The demo's table and picture."""

from pathlib import Path

from matplotlib.figure import Figure

from optax_extras._demo.training import Result


def table(results: dict[str, Result]) -> str:
    lines = [f"{'optimizer':<12}{'train loss':>12}{'test accuracy':>15}{'steps/s':>10}{'state size':>13}"]
    lines[0] += f"{'bytes/param':>13}"
    for name, result in results.items():
        last, skips = result.curve[-1], f"  (skipped {result.skipped_steps})" if result.skipped_steps else ""
        lines.append(
            f"{name:<12}{last.loss:>12.4f}{last.accuracy:>15.1%}{result.steps_per_second:>10.0f}"
            f"{result.state_bytes / 1024:>9.1f} KiB{result.bytes_each:>13.1f}{skips}"
        )
    return "\n".join(lines)


def save_curves(results: dict[str, Result], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    loss_axes, accuracy_axes = figure.subplots(1, 2)
    for name, result in results.items():
        steps, losses, accuracies = zip(*result.curve, strict=True)
        marker = "o" if len(steps) == 1 else ""
        loss_axes.plot(steps, losses, marker=marker)
        accuracy_axes.plot(steps, [100 * accuracy for accuracy in accuracies], marker=marker, label=name)
    loss_axes.set(xlabel="step", ylabel="training loss", yscale="log")
    accuracy_axes.set(xlabel="step", ylabel="test accuracy (%)")
    accuracy_axes.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
