"""The picture of `plan`: the mix and the passes over the steps."""

from .console import CommandError, Report, escape, import_extra
from .plan_phases import with_all_sources

_LEGEND_ROWS = 25


def plot(report: Report, path: str) -> None:
    figure = import_extra("matplotlib.figure", "--plot").Figure(figsize=(9, 6))
    formats = figure.canvas.get_supported_filetypes()
    if path.rpartition(".")[2].lower() not in formats:
        raise CommandError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path}.")
    mix, passes = figure.subplots(2, 1, sharex=True)
    phases = with_all_sources(
        report["phases"], [source["name"] for source in report["sources"]], always=True
    )
    names = [escape(source["name"]).replace("$", r"\$") for source in report["sources"]]
    # Within a phase both are straight lines, so its two ends are all that is needed.
    steps = [float(phase[key]) for phase in phases for key in ("start_step", "end_step")]

    def curves(*keys: str) -> list[list[float]]:
        return [[p["sources"][i][k] for p in phases for k in keys] for i in range(len(names))]

    colors = import_extra("matplotlib", "--plot").colormaps["tab20"].colors
    colors = [*colors[::2], *colors[1::2]] * len(names)
    areas = mix.stackplot(steps, curves("weight", "weight"), colors=colors)
    mix.set(ylabel="share of the samples", ylim=(0, 1), xlim=(0, steps[-1]))
    for curve, color in zip(curves("passes_before", "passes_after"), colors, strict=False):
        passes.plot(steps, curve, color=color)
    passes.axhline(1, color="gray", linestyle=":")
    passes.set(xlabel="step", ylabel="passes", ylim=(0, None))
    columns = -(-len(names) // _LEGEND_ROWS)
    mix.legend(areas, names, loc="upper left", bbox_to_anchor=(1.01, 1), ncols=columns)
    figure.savefig(path, dpi=130, bbox_inches="tight")
