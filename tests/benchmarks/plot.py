"""The picture in docs/performance.md."""

OURS, LIMIT, GOAL = "#1f6feb", "#cf222e", "#24292f"


def draw(path, summaries):
    """One row for each `zoo.Summary`."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(11, 1.4 + 0.36 * len(summaries)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.15)  # A reader's font may be wider than ours.
    figure.suptitle(f"Default settings, one row a request. {summaries[0].device}", fontsize=10)
    many, one = figure.subplots(1, 2, sharey=True)
    many.invert_yaxis()

    shares = {s.title: s.share for s in summaries}
    notes = [f"{s.share:.0%} of {s.limit}\n{s.rate:,.0f} a second" for s in summaries]
    panel(many, shares, notes, "256 callers: share of the model's limit (more is better)")
    many.xaxis.set_major_formatter(PercentFormatter(1))
    if goals := [(s.goal, row) for row, s in enumerate(summaries) if s.goal]:
        many.scatter(*zip(*goals, strict=True), 220, GOAL, marker="|", label="target", zorder=3)
        many.legend(loc="lower left", bbox_to_anchor=(0, 1), frameon=False, borderpad=0, fontsize=8)

    ratios = {s.title: s.p50 / s.floor for s in summaries}
    notes = [
        f"{s.p50 / s.floor:.2f} times\n{s.p50:,.0f} against {s.floor:,.0f} us" for s in summaries
    ]
    panel(one, ratios, notes, "One caller's p50 over the floor (less is better)")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "asynctrt"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def panel(axes, values, notes, title):
    axes.barh(list(values), list(values.values()), 0.6, color=OURS)
    axes.axvline(1, color=LIMIT, linestyle="--", linewidth=1)
    axes.set_xlim(0, 1.03 * max(1, *values.values()))
    for row, note in enumerate(notes):
        axes.text(1.02, row, note, transform=axes.get_yaxis_transform(), va="center", fontsize=8)
    axes.set_xlabel(title, fontsize=9)
    axes.tick_params(labelsize=9)
    axes.spines[["top", "right"]].set_visible(False)
