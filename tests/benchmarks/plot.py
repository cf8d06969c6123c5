"""The picture in docs/performance.md."""

OURS, OTHERS, LIMIT = "#1f6feb", "#9aa4af", "#cf222e"


def draw(path, stack, bars, floor, ceiling):
    """`bars` has each way's p50 for one caller, in microseconds, and its requests a second."""
    import matplotlib
    from matplotlib.figure import Figure

    names = sorted(bars, key=lambda name: bars[name][1])
    colours = [OURS if name.startswith("pool") else OTHERS for name in names]
    labels = [name.replace("pool.infer", "asynctrt") for name in names]
    figure = Figure(figsize=(9.5, 3), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.25)  # A reader's font may be wider than ours.
    figure.suptitle(f"ResNet-50 fp16, one image a request. {stack}", fontsize=10)
    panels = [
        (1, "Requests a second, 256 callers (more is better)", ceiling, "ceiling"),
        (0, "One caller's p50, microseconds (less is better)", floor, "floor"),
    ]
    for axes, (column, title, limit, word) in zip(
        figure.subplots(1, 2, sharey=True), panels, strict=True
    ):
        values = [bars[name][column] for name in names]
        drawn = axes.barh(labels, values, color=colours)
        line = axes.axvline(limit, color=LIMIT, linestyle="--", linewidth=1)
        axes.bar_label(drawn, [f"{value:,.0f}" for value in values], padding=7, fontsize=9)
        axes.set_xlim(0, 1.2 * max(*values, limit))
        axes.set_ylim(-0.6, len(names) + 0.1)
        axes.text(
            limit, len(names) - 0.3, f" {word} {limit:,.0f}", color=line.get_color(), fontsize=9
        )
        axes.set_xlabel(title, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "asynctrt"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
