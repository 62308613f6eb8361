"""What all plots share."""

from matplotlib.axes import Axes

SOURCE, TARGET, MODEL, PATH = "#2a6fbb", "#b9bec6", "#e4572e", "#30343b"


def axes_or_new(ax: Axes | None, size: tuple[float, float] = (4.5, 4.5)) -> Axes:
    """`ax`, or axes on a new pyplot figure, without their top and right frame."""
    if ax is None:
        from matplotlib import pyplot  # it picks a backend, which drawing to a file does not need

        ax = pyplot.subplots(figsize=size, layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def literal(text: str) -> str:
    """`text` as a label that matplotlib neither reads as a formula nor hides from the legend."""
    return text.replace("$", r"\$").replace("_", " _", text.startswith("_"))
