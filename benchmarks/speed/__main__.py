"""Times our steps beside their peers', on whichever device JAX finds."""

import argparse
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks import reporting
from benchmarks.speed import curvature, layouts, matrices, optimizers, sparse
from benchmarks.speed.timing import Row
from benchmarks.speed.trees import TREES


def _cell(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else "-" if value is None else str(value)


def main() -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.
    others = {
        "small": optimizers.measure_small,
        "matrices": matrices.measure,
        "curvature": curvature.measure,
        "sparse": sparse.measure,
        "layouts": layouts.measure,
    }
    parts = [*TREES, *others]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument(
        "--dtypes", nargs="+", choices=["float32", "bfloat16"], default=["float32", "bfloat16"]
    )
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--json", type=Path, help="also write the results here")
    options = parser.parse_args()
    results: dict[str, Any] = {"hardware": reporting.hardware()}
    print(results["hardware"])

    def record(title: str, measured: Iterable[Row]) -> None:
        rows = results[title] = list(measured)
        reporting.print_table(
            title, list(rows[0]), ([_cell(value) for value in row.values()] for row in rows)
        )
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))

    for part in options.only:
        if part in TREES:
            for dtype in options.dtypes:
                record(f"{part}, {dtype}", optimizers.measure(part, dtype, options.repeats))
        else:
            record(part, others[part](options.repeats))


if __name__ == "__main__":
    main()
