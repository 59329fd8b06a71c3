"""MNIST-1D's CNN with the batch raised 32-fold, at equal epochs."""

from benchmarks import reporting, study
from benchmarks.mnist1d import accuracy, classification
from optax_extras._demo.tasks import ConvNet

EXAMPLES_SEEN = 30 * 4000
SMALL, LARGE = 25, 800


def main() -> None:
    results = [
        study.compete(
            classification(ConvNet(), size, EXAMPLES_SEEN // size),
            study.CONTESTANTS,
            # Fewer steps each decay more, so that the total is the same.
            shrink=0.0005 * size / SMALL,
            rate_factor=factor,
        )
        for size, factor in ((SMALL, 1 / study.GRID_FACTOR), (LARGE, 1))
    ]

    def cells(outcome: study.Outcome) -> list[str]:
        seconds = reporting.spread((run.seconds[-1] for run in outcome.runs), ".1f")
        return [f"{outcome.setting.rate:.2g}", accuracy(outcome), seconds]

    reporting.print_table(
        f"Batch {SMALL} for {EXAMPLES_SEEN // SMALL} steps, and {LARGE} for {EXAMPLES_SEEN // LARGE}",
        [
            "Optimizer",
            *(f"{what}, {size}" for size in (SMALL, LARGE) for what in ("Rate", "Accuracy", "Seconds")),
        ],
        [[name, *cells(results[0][name]), *cells(results[1][name])] for name in study.CONTESTANTS],
    )
    reporting.plot(
        "large_batch",
        results[1],
        lambda run: 100 * (1 - run.test),
        ylabel=f"test accuracy (%), batch {LARGE}",
    )


if __name__ == "__main__":
    main()
