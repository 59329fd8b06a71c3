"""Muon on the character transformer, with each dtype for its iteration and each table of coefficients."""

import functools

from benchmarks import fewer_steps, reporting, study, transformer


def main() -> None:
    size = transformer.SIZES[transformer.size_parser("muon_precision", __doc__).parse_args().size]
    muon = fewer_steps.contestants(size)["muon"]
    setting, rows = fewer_steps.tune("muon", size, size.steps).best, []
    for table in ("jordan", "polar_express"):
        rows.append([table])
        for dtype in ("float32", "float16", "bfloat16"):
            factory = functools.partial(muon.factory, ns_dtype=dtype, coefficients=table)
            trainer = fewer_steps.trainer_for(muon._replace(factory=factory), size, size.steps)
            rows[-1].append(
                reporting.spread((trainer.run(setting, s).validation[-1] for s in study.SEEDS), ".3f")
            )
    title = f"Validation loss after {size.steps} steps, with {setting}"
    reporting.print_table(title, ["Coefficients", "float32", "float16", "bfloat16"], rows)


if __name__ == "__main__":
    main()
