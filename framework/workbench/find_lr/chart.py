"""Draws the loss against the learning rate."""

from pathlib import Path

from matplotlib import style
from matplotlib.figure import Figure

from framework.io.files import PICTURE_MARK, atomic_write
from framework.workbench.find_lr.curve import Curve


def draw_curve(curve: Curve, configured: float, file: Path) -> None:
    """Writes a PNG, which marks the suggestion and the config's own learning rate."""
    with style.context("default"):  # the user's matplotlibrc may ask for TeX, or for white on black
        figure = Figure((7.5, 4), dpi=110, layout="constrained")
        axes = figure.add_subplot(xscale="log", xlabel="SOLVER.BASE_LR", ylabel="total_loss")
        axes.plot(curve.learning_rates, curve.losses, color="#0072b2", alpha=0.3, linewidth=0.8, label="each step")
        axes.plot(curve.learning_rates, curve.smoothed, color="#0072b2", linewidth=2, label="smoothed")
        if configured:
            axes.axvline(configured, color="#6b7280", linestyle=":", label=f"the config's: {configured:g}")
        if curve.suggestion:
            axes.axvline(curve.suggestion, color="#d55e00", label=f"suggested: {curve.suggestion:g}")
        # The losses after it diverges would flatten the rest.
        before = curve.losses[: max(int(curve.smoothed.argmin()) + 1, curve.ramp.window)]
        bottom, top = min(curve.losses), max(before)
        margin = (top - bottom) or abs(top) or 1
        axes.set_ylim(bottom - 0.05 * margin, top + 0.25 * margin)
        axes.grid(color="#eceef1")
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(loc="lower left", frameon=False)
        with atomic_write(file) as partial:
            figure.savefig(partial, format="png", metadata={"Software": PICTURE_MARK})
